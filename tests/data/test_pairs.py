"""Preferences between two pictures."""

import base64
import logging
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_models.data.benchmarks import as_pair
from mm_models.data.load import load_conversations, read_data
from mm_models.data.options import Reading
from mm_models.data.rows import read_prompts
from mm_models.data.splits import split_rows
from mm_models.data.values import Record
from tests.data.helpers import PEAR, PLUM, save_picture, seen, write, write_rows

FIG = (12, 12)
PAIR = {"chosen": "pear.jpg", "rejected": "pics/plum.png"}
ASK = {"role": "user", "content": "a pear"}
DRAWN = [("user", "a pear"), ("assistant", PEAR), ("assistant", PLUM)]
EDITED = [("user", FIG, "a pear"), *DRAWN[1:]]


def drew(path):
    return {"role": "assistant", "content": [{"type": "image", "path": path}]}


IN_MESSAGES = {name: [drew(path)] for name, path in PAIR.items()}
FORMS = {
    **{name: ({name: "a pear", **PAIR}, DRAWN) for name in ("prompt", "caption", "text", "question", "instruction")},
    "messages": ({"messages": [ASK], **PAIR}, DRAWN),
    "a judge's question": ({"question": "Is it a pear?", "prompt": "a pear", "source": "web", **PAIR}, DRAWN),
    "source": ({"instruction": "a pear", "source": "fig.png", **PAIR}, EDITED),
    "image": ({"prompt": "a pear", "image": "fig.png", **PAIR}, EDITED),
    "prompt and source": ({"prompt": "a pear", "source": "fig.png", **PAIR}, EDITED),
    "caption and image": ({"caption": "a pear", "image": "fig.png", **PAIR}, EDITED),
    "image is chosen": ({"text": "a pear", "image": "pear.jpg", "rejected": "pics/plum.png"}, DRAWN),
    "target is chosen": (
        {"instruction": "a pear", "source": "fig.png", "target": "pear.jpg", "rejected": "pics/plum.png"},
        EDITED,
    ),
}
NEED_NO_TASK = {
    "answers": ({"prompt": "a pear", **IN_MESSAGES}, DRAWN),
    "answers to a caption": ({"caption": "a pear", **IN_MESSAGES}, DRAWN),
    "answers to an edit": ({"instruction": "a pear", "source": "fig.png", **IN_MESSAGES}, EDITED),
    "conversations": ({name: [ASK, drew(path)] for name, path in PAIR.items()}, DRAWN),
    "verl-omni": ({"prompt": [ASK], "img_win": "pear.jpg", "img_lose": "pics/plum.png", "win_score": 0.9}, DRAWN),
}


@pytest.fixture
def folder(folder):
    save_picture(folder / "fig.png", FIG)
    return folder


def pairs(data):
    return seen({"messages": row["messages"] + row["rejected"]} for row in data)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("form", FORMS | NEED_NO_TASK)
def test_every_form_of_pair(folder, form, suffix):
    row, expected = (FORMS | NEED_NO_TASK)[form]
    file = write_rows(folder / f"rows.{suffix}", [row])
    data = load_conversations(file, "draw")
    assert pairs(data) == pairs(load_conversations(data)) == [expected]
    assert pairs(read_data(file, task="draw", answers="optional").rows) == [expected]
    if form in NEED_NO_TASK:
        assert pairs(load_conversations(file)) == [expected]
    else:
        with pytest.raises(ValueError, match=r"It is a picture.*set `task` to 'draw'"):
            load_conversations(file)


@pytest.mark.parametrize("form", ["prompt", "caption", "messages", "source", "image", "answers", "verl-omni"])
def test_a_batch_run_draws_the_prompt_of_a_pair(folder, form):
    row, expected = (FORMS | NEED_NO_TASK)[form]
    (found,) = read_prompts(write_rows(folder / "rows.jsonl", [row]), task="draw")
    assert found.error is None and seen([{"messages": found.messages}]) == [expected[:1]]


KINDS = {
    "path": lambda path: path,
    "with a space": str,
    "no suffix": lambda path: str(shutil.copy(path, path.with_suffix(""))),
    "file URL": Path.as_uri,
    "data URL": lambda path: "data:;base64," + base64.b64encode(path.read_bytes()).decode(),
    "bytes": Path.read_bytes,
    "cell": lambda path: {"bytes": path.read_bytes(), "path": None},
    "PIL": lambda path: Image.open(path).copy(),
    "array": lambda path: np.array(Image.open(path)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_picture_in_a_pair(folder, kind):
    rows = [{"prompt": "a pear"} | {name: KINDS[kind](folder / path) for name, path in PAIR.items()}]
    assert pairs(load_conversations(rows, "draw")) == [DRAWN]
    if kind not in ("no suffix", "data URL"):  # these could be text
        with pytest.raises(ValueError, match=r"field 'chosen': It is a picture.*`task`"):
            load_conversations(rows)


def test_image_columns_of_a_data_set_under_other_names(folder):
    cells = {"says": ["a pear"], "good": [str(folder / "pear.jpg")], "bad": [str(folder / "pics/plum.png")]}
    data = datasets.Dataset.from_dict(cells).cast_column("good", datasets.Image()).cast_column("bad", datasets.Image())
    columns = {"prompt": "says", "chosen": "good", "rejected": "bad"}
    assert pairs(load_conversations(data, "draw", columns=columns)) == [DRAWN]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rejected": "A fig."}, "field 'rejected': It is text, but 'chosen' is a picture"),
        ({"chosen": "A fig."}, "field 'chosen': It is text, but 'rejected' is a picture"),
        (IN_MESSAGES | {"rejected": "A fig."}, "field 'rejected': It is text"),
        ({"rejected": "gone.png"}, "field 'rejected': .*gone.png: there is no such file"),
        ({"rejected": None}, "field 'rejected': It is empty"),
        ({"chosen": ["pear.jpg", "fig.png"]}, "field 'chosen': Expected one picture, but got 2"),
        ({"chosen": "../outside.png"}, "outside the data's folder"),
        ({"prompt": " "}, "field 'prompt': It is empty"),
        ({"before": "fig.png"}, "'before' seems to hold a picture"),
    ],
)
def test_a_bad_pair_is_named(folder, changes, message):
    good = {"prompt": "a pear", **PAIR}
    with pytest.raises(ValueError, match=f"row 2 .*{message}"):
        load_conversations(write_rows(folder / "rows.jsonl", [good, good | changes]), "draw")


def test_texts_that_mention_pictures_stay_texts():
    data = load_conversations([{"prompt": "Which?", "chosen": "Open a.png", "rejected": {"url": "b.png", "n": 1}}])
    assert pairs(data)[0][1:] == [("assistant", "Open a.png"), ("assistant", '{"url": "b.png", "n": 1}')]


def test_a_picture_against_its_copy_is_a_tie(folder, caplog):
    shutil.copy(folder / "pear.jpg", folder / "copy.jpg")
    rows = [{"prompt": "a pear", **PAIR}, {"prompt": "a pear", "chosen": "pear.jpg", "rejected": "copy.jpg"}]
    assert len(load_conversations(write_rows(folder / "rows.jsonl", rows), "draw")) == 2
    assert "row 2 (line 2): The chosen and the rejected answer are the same" in caplog.text


def picked(folder, label, **changes):
    return {
        "are_different": True,
        "best_image_uid": "a1",
        "caption": "a pear",
        "created_at": "2023-04-05",
        "has_label": True,
        **{f"image_{side}_uid": f"a{side}" for side in (0, 1)},
        **{f"image_{side}_url": f"https://example.invalid/a{side}.png" for side in (0, 1)},
        "jpg_0": (folder / "pear.jpg").read_bytes(),
        "jpg_1": (folder / "pics/plum.png").read_bytes(),
        "label_0": label,
        "label_1": label and 1 - label,
        **{"model_0": "a", "model_1": "b", "ranking_id": 7, "user_id": 3, "num_example_per_prompt": 2},
        "__index_level_0__": 0,
    } | changes


@pytest.mark.parametrize("route", ["parquet", "dataset"])
def test_pick_a_pic_as_published(folder, told, route):
    rows = [picked(folder, label) for label in (1.0, 0.5, 0.0, None)]
    rows += [picked(folder, 1.0, **it) for it in ({"has_label": False}, {"are_different": False}, {"caption": ""})]
    source = write_rows(folder / "rows.parquet", rows) if route == "parquet" else datasets.Dataset.from_list(rows)
    assert pairs(load_conversations(source)) == [DRAWN, [DRAWN[0], DRAWN[2], DRAWN[1]]]
    (count,) = [line for line in told.messages if line.startswith("Left out 5 pair(s)")]
    assert count.endswith("1 tied, 2 without a label, 1 of one picture twice, 1 without a caption.")
    assert all(record.levelno < logging.WARNING for record in told.records)


def test_pick_a_pic_in_a_table(folder):
    def table(*labels):
        lines = [f"a pear;pear.jpg;pics/plum.png;{label};TRUE" for label in labels]
        return write(folder / "rows.csv", "\n".join(["Caption;JPG_0;JPG_1;Label_0;Has_Label", *lines]))

    data = load_conversations(table("1", "1.0", "1,0", "True", "0.5", "0,5", "", "NaN", "0", "0.0"))
    assert [pair[1][1] for pair in pairs(data)] == [PEAR] * 4 + [PLUM] * 2
    with pytest.raises(ValueError, match="has no pair to learn from: 2 tied"):
        load_conversations(table("0.5", "0.5"))
    for label in ("left", "2", "0.7"):
        with pytest.raises(ValueError, match=f"row 2 .*'Label_0': Expected one of 0, 0.5, 1, but got '{label}'"):
            load_conversations(table("1", label))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from([0, 1]), st.sampled_from([int, float, bool, str, "{:.2f}".format, " {:e} ".format]))
def test_a_label_names_the_winner_however_it_is_spelt(label, spell):
    record = Record("", {"caption": "a", "jpg_0": "a.jpg", "jpg_1": "b.jpg", "label_0": spell(label)}, Path())
    assert dict(as_pair(record, Reading()).names) == {"chosen": f"jpg_{1 - label}", "rejected": f"jpg_{label}"}


def test_pick_a_pic_gives_its_prompts_or_one_side_on_request(folder):
    rows = [picked(folder, 0.5), picked(folder, 0.0)]
    prompts = read_data(rows, task="draw", answers="optional", columns={"jpg_0": None, "jpg_1": None}).rows
    assert seen(prompts) == seen({"messages": row.messages} for row in read_prompts(rows)) == [DRAWN[:1]] * 2
    assert seen(load_conversations(rows, "draw", columns={"image": "jpg_0"})) == [DRAWN[:2]] * 2
    assert seen(load_conversations([row | {"image": row["jpg_0"]} for row in rows], "draw")) == [DRAWN[:2]] * 2


def shaded(prompt, chosen, rejected, source=None):
    shades = {"chosen": chosen, "rejected": rejected, "image": source}
    return {"prompt": prompt} | {name: Image.new("L", (2, 2), shade) for name, shade in shades.items() if shade}


@pytest.mark.parametrize("other", [("a", 3, 4), ("b", 1, 4), ("b", 3, 2), ("b", 2, 4), ("b", 3, 1), ("b", 3, 4, 2)])
def test_a_held_out_pair_shares_no_picture_and_no_prompt(other):
    subjects = read_data([shaded("a", 1, 2), shaded(*other), shaded("c", 5, 6)], task="draw").subjects
    assert {tuple(split_rows(subjects, count=1, seed=seed)[1]) for seed in range(8)} == {(2,)}
    assert split_rows(subjects[:1], subjects[1:])[1] == [1]


def test_one_instruction_on_other_pictures_is_another_prompt():
    first, second = read_data([shaded("redder", 1, 2, 3), shaded("redder", 4, 5, 6)], task="draw").subjects
    assert set(first).isdisjoint(second)


def test_a_prompt_of_a_trained_pair_is_not_scored():
    given = read_data(["a", "b"], task="draw", answers="optional").subjects
    assert split_rows(read_data([shaded("a", 1, 2)], task="draw").subjects, given)[1] == [1]


def test_the_fingerprints_follow_the_rejected_pictures_pixels(folder):
    file = write_rows(folder / "rows.jsonl", [{"prompt": "a pear", **PAIR}])
    before = read_data(file, task="draw")
    Image.new("RGB", PLUM).save(folder / "pics/plum.png")
    after = read_data(file, task="draw")
    assert before.fingerprint != after.fingerprint and before.content_fingerprint != after.content_fingerprint
    assert before.rows.cache_files != after.rows.cache_files


def test_rejected_pictures_count_in_the_memory_of_a_batch(folder, monkeypatch):
    monkeypatch.setattr("mm_models.data.store.BATCH_BYTES", 2**14)
    row = shaded("a", 1, 2) | {"rejected": save_picture(folder / "big.bmp", (100, 100)).read_bytes()}
    assert len(load_conversations([row] * 3, "draw").data.to_batches()) == 3
