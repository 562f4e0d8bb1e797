"""Prompts to draw, as rewards and evaluation read them."""

import json

import pytest

from mm_models.data.load import load_conversations, read_data
from mm_models.data.rows import read_prompts
from tests.data.helpers import ASKED, PEAR, PLUM, qa, seen, write, write_rows

TEXTS = ['a sign that says "007", in red', "<image> (a pear:1.2)", "an icon for notes.pdf", "pear"]
NOTES = {
    "none": {},
    "GenEval": {"tag": "counting", "include": [{"class": "pear", "count": 2}], "exclude": []},
    "a judge's question": {"question": "Which fruit?", "choices": ["pear", "fig"], "answer": "pear"},
    "a layout": {"label": "pear", "boxes": [[1, 2, 3, 4]], "points": [[2, 3]], "objects": ["pear"], "target": "left"},
    "provenance": {"image_id": 139, "source": "coco", "context": "fruit", "label": False},
}


def to_draw(source, **options):
    return read_data(source, task="draw", answers="optional", **options).rows


def test_plain_prompts(folder):
    file = write(folder / "prompts.txt", "\ufeff" + "\r\n\r\n".join(TEXTS))
    for source in (file, TEXTS, write(folder / "prompts.json", json.dumps(TEXTS))):
        data = to_draw(source)
        assert seen(data) == [[("user", text)] for text in TEXTS]
        assert list(map(json.loads, data["columns"])) == [{"prompt": text} for text in TEXTS]
    with pytest.raises(ValueError, match="they need `rewards`"):
        load_conversations(file, "draw")


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("notes", NOTES)
def test_other_columns_are_kept_and_stay_out_of_the_prompt(folder, notes, suffix):
    rows = [{name: "a pear", **NOTES[notes]} for name in ("prompt", "caption", "text")]
    file = write_rows(folder / f"rows.{suffix}", rows)
    data = to_draw(file)
    batch = [{"messages": row.messages} for row in read_prompts(file, task="draw")]
    assert seen(data) == seen(batch) == [[("user", "a pear")]] * 3
    assert suffix == "csv" or list(map(json.loads, data["columns"])) == rows


@pytest.mark.parametrize("picture", ["source", "image"])
@pytest.mark.parametrize("name", ["instruction", "prompt"])
def test_an_edit_needs_no_target(folder, name, picture):
    row = {"source": "web", name: "ripen it", picture: "pear.jpg", "objects": ["pear"]}
    assert seen(to_draw(write_rows(folder / "rows.jsonl", [row]))) == [[("user", PEAR, "ripen it")]]


def test_rows_with_answers_keep_them(folder):
    rows = [
        {"caption": "a pear", "image": "pear.jpg"},
        {"instruction": "a plum", "source": "pear.jpg", "target": "pics/plum.png"},
        {"prompt": "Hi", "completion": "Hello"},
        qa(),
        {"prompt": "What?", "image": "pear.jpg", "answer": "A pear."},
    ]
    assert seen(to_draw(write_rows(folder / "rows.jsonl", rows))) == [
        [("user", "a pear"), ("assistant", PEAR)],
        [("user", PEAR, "a plum"), ("assistant", PLUM)],
        [("user", "Hi"), ("assistant", "Hello")],
        ASKED,
        [("user", PEAR, "What?"), ("assistant", "A pear.")],
    ]


def test_a_picture_that_may_be_the_one_to_edit_is_not_dropped(folder):
    file = write_rows(folder / "rows.jsonl", [{"prompt": "ripen it", "before": "pear.jpg"}])
    with pytest.raises(ValueError, match="'before' seems to hold a picture"):
        to_draw(file)
    assert seen(to_draw(file, columns={"image": "before"})) == [[("user", PEAR, "ripen it")]]
    kept = to_draw(file, columns={"before": None})
    assert seen(kept) == [[("user", "ripen it")]] and json.loads(kept[0]["columns"])["before"] == "pear.jpg"


@pytest.mark.parametrize("name", ["prompt", "caption", "instruction"])
def test_an_empty_prompt_is_named(name):
    with pytest.raises(ValueError, match=f"row 2 .*field '{name}': It is empty"):
        to_draw([{name: "a pear", "tag": "a"}, {name: "", "tag": "b"}])
