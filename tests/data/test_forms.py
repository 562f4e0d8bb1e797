import json

import pytest

from mm_models.data.load import load_conversations
from tests.data.helpers import (
    ASKED,
    CAPTIONED,
    EXPECTED,
    FORMS,
    PEAR,
    PLUM,
    ROWS,
    answers,
    chat,
    load,
    qa,
    save_picture,
    seen,
    text,
    write,
    write_rows,
)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_file_type(folder, form, suffix):
    row, expected = FORMS[form]
    data = load(write_rows(folder / f"rows.{suffix}", [row]), "caption")
    assert data.column_names == ["messages"]
    assert seen(data) == [expected]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_all_forms_share_a_file(folder, suffix):
    assert seen(load(write_rows(folder / f"rows.{suffix}", ROWS), "caption")) == EXPECTED


def test_captions_need_a_task_and_can_teach_drawing(folder):
    file = write_rows(folder / "rows.csv", [{"image": "pear.jpg", "text": "A pear."}])
    assert seen(load_conversations(file, "draw")) == [[("user", "A pear."), ("assistant", PEAR)]]
    with pytest.raises(ValueError, match="'caption' or 'draw'"):
        load_conversations(file)
    with pytest.raises(ValueError, match="Unknown task 'drew'"):
        load_conversations(file, "drew")


def test_columns_map_our_names_to_the_users(folder):
    file = write_rows(folder / "rows.csv", [qa(image="id-7", Photo="pear.jpg", answer="No", caption="A pear.")])
    assert seen(load_conversations(file, "caption", columns={"image": "photo", "text": "caption"})) == [CAPTIONED]
    with pytest.raises(ValueError, match="Unknown name 'photo'"):
        load_conversations(file, columns={"photo": "image"})
    with pytest.raises(ValueError, match=r"names 'reply', but .* has only .*'caption'"):
        load_conversations(file, columns={"image": "Photo", "answer": "reply"})


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


FOLLOWED_UP = [*ASKED, ("user", "Ripe?"), ("assistant", "Yes.")]
ALPACA = {"instruction": "Translate.", "input": "Birne", "output": "Pear", "source": "web", "text": "Below is..."}
TRANSLATED = [("user", "Translate.\nBirne"), ("assistant", "Pear")]
SWIFT = {"query": "Ripe?", "response": "Yes.", "history": [["<image>What?", "A pear."]], "images": ["pear.jpg"]}
PUBLIC_FORMS = {
    "the_cauldron": (
        {
            "images": ["pear.jpg"],
            "texts": [{"user": q, "assistant": a, "source": "x"} for q, a in [("What?", "A pear."), ("Ripe?", "Yes.")]],
        },
        [FOLLOWED_UP],
    ),
    "trl texts": ({"image": "pear.jpg", "prompt": "What?", "completion": "A pear."}, [ASKED]),
    "trl messages": (
        {"images": ["pear.jpg"], "prompt": [user("What?")], "completion": [assistant("A pear.")]},
        [ASKED],
    ),
    "trl parts": (
        {"images": ["pear.jpg"], "prompt": [user([{"type": "image"}, text("What?")])], "completion": "A pear."},
        [ASKED],
    ),
    "marker with no picture": (
        {"prompt": "<image>?", "completion": "A tag."},
        [[("user", "<image>?"), ("assistant", "A tag.")]],
    ),
    "alpaca": (ALPACA, [TRANSLATED]),
    "alpaca with a marker": (
        {"instruction": "<image>What?", "input": "", "output": "A pear.", "images": ["pear.jpg"]},
        [ASKED],
    ),
    "ms-swift": (SWIFT, [FOLLOWED_UP]),
    "bagel edits": (
        {"image_list": ["pear.jpg", "pics/plum.png", "pear.jpg"], "instruction_list": [["Plum", "A plum"], ["Back"]]},
        [[("user", PEAR, "Plum"), ("assistant", PLUM), ("user", "Back"), ("assistant", PEAR)]],
    ),
    "bagel captions": (
        {"image": "pear.jpg", "captions": json.dumps({"flux": "a pear", "short": "pear"})},
        [[("user", "a pear"), ("assistant", PEAR)], [("user", "pear"), ("assistant", PEAR)]],
    ),
    "a caption and its prompt": (
        {"image": "pear.jpg", "text": "Fig", "prompt": "Say"},
        [[("user", "Fig"), ("assistant", PEAR)]],
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", PUBLIC_FORMS)
def test_the_forms_of_public_data_sets(folder, form, suffix):
    row, expected = PUBLIC_FORMS[form]
    assert seen(load_conversations(write_rows(folder / f"rows.{suffix}", [row]), "draw")) == expected


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        (ALPACA, {"question": "instruction", "answer": "output"}, TRANSLATED),
        (SWIFT, {"question": "query", "answer": "response"}, FOLLOWED_UP),
        (
            {"image": "pear.jpg", "captions": '{"flux": "a pear"}'},
            {"text": "captions"},
            [("user", "a pear"), ("assistant", PEAR)],
        ),
    ],
)
def test_mapping_by_hand_drops_nothing(folder, row, columns, expected):
    assert seen(load_conversations(write_rows(folder / "rows.jsonl", [row]), "draw", columns=columns)) == [expected]


RECEIPT = '{"type": "bill", "shop": "Café \\"X\\"", "total": 1.50, "id": "007", "items": [{"a": true, "b": null}]}'


@pytest.mark.parametrize(
    "row",
    [
        qa(answer="HERE"),
        {"image": "pear.jpg", "text": "HERE"},
        chat("Read", "HERE"),
        {"prompt": "Read", "completion": "HERE"},
    ],
)
def test_an_answer_that_is_a_json_object_keeps_its_order_and_digits(folder, row):
    for written in (RECEIPT, f"[{RECEIPT}]"):
        file = write(folder / "rows.jsonl", json.dumps(row).replace('"HERE"', written))
        assert answers(load_conversations(file, "caption")) == [written]


@pytest.fixture
def coco(tmp_path):
    """annotations -> their file, in COCO's own layout."""
    save_picture(tmp_path / "coco" / "val2017" / "1.jpg", PEAR)

    def coco(annotations, size=PEAR):
        document = {
            "images": [{"id": 1, "file_name": "1.jpg", "width": size[0], "height": size[1]}],
            "categories": [{"id": 3, "name": "pip"}, {"id": 4, "name": "leaf"}],
            "annotations": [{"image_id": 1, **annotation} for annotation in annotations],
        }
        return write(tmp_path / "coco" / "annotations" / "some_val2017.json", json.dumps(document))

    return coco


@pytest.mark.filterwarnings("error")
def test_coco_captions(coco):
    file = coco([{"caption": "A pear. \n"}, {"caption": "Fruit."}])
    for source in (file, file.parents[1]):
        assert seen(load_conversations(source, "caption")) == [CAPTIONED, [CAPTIONED[0], ("assistant", "Fruit.")]]
    with pytest.raises(ValueError, match=r"as COCO annotations: it lacks the key or id '2'"):
        load_conversations(coco([{"caption": "Lost", "image_id": 2}]), "caption")


@pytest.mark.filterwarnings("error")
def test_coco_boxes_teach_their_centres(coco, caplog):
    pips = [{"category_id": 3, "bbox": box, "iscrowd": 0} for box in ([0, 0, 20, 10], [40, 20, 40, 20])]
    data = load_conversations(coco([*pips, {"category_id": 4, "bbox": [0, 0, 9, 9], "iscrowd": 1}], size=(80, 40)))
    assert answers(data) == ['<points x1="12.5" y1="12.5" x2="75.0" y2="75.0" alt="pip">pip</points>']
    assert data[0]["boxes"] == [[0, 0, 25, 25], [50, 50, 100, 100]]
    assert "Left out 1 row(s)" in caplog.text
    with pytest.raises(ValueError, match="drawn on a picture of 20x40, but upright it is 40x20"):
        load_conversations(coco(pips[:1], size=(20, 40)))
