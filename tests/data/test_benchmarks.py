"""Made-up rows in the layouts that benchmarks publish."""

import base64
import io
import json

import pandas as pd
import pytest
from PIL import Image

from mm_models.data.load import load_conversations, read_data
from mm_models.data.rows import read_prompts
from tests.data.helpers import ASKED, PEAR, PLUM, answers, qa, save_picture, seen, write, write_rows

TEN = ["fig"] * 3 + ["A pear."] * 7
ASKING = {"image": "pear.jpg", "question": "What?"}


def encoded(size, kind="JPEG"):
    Image.new("RGB", size).save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def saved_by_pandas(path, rows):
    pd.DataFrame(rows).to_csv(path, sep="\t", index=False)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "written", [TEN, [{"answer": text, "answer_confidence": "yes"} for text in TEN], {"answer": TEN}], ids=type
)
def test_the_most_common_answer_is_learnt_and_all_are_kept(folder, suffix, written):
    data = load_conversations(write_rows(folder / f"rows.{suffix}", [ASKING | {"answers": written}]))
    assert seen(data) == [ASKED] and data[0]["accepted"] == TEN
    assert load_conversations(data).to_list() == data.to_list()


def test_a_list_in_the_answer_column_is_scored_but_not_learnt_unasked(folder):
    rows = [qa(answer=["A pear.", "it's ripe"])]
    for file in (write_rows(folder / "rows.jsonl", rows), saved_by_pandas(folder / "rows.tsv", rows)):
        assert read_data(file, evaluating=True).rows[0]["accepted"] == ["A pear.", "it's ripe"]
        with pytest.raises(ValueError, match=r'columns={"answers": "answer"}'):
            load_conversations(file)
        assert seen(load_conversations(file, columns={"answers": "answer"})) == [ASKED]


@pytest.mark.parametrize("text", ['["pear", "fig"]', "[2014, 2016]", "[Chad, Peru]"])
def test_an_answer_that_only_looks_like_a_list_stays_one_text(folder, text):
    data = read_data(write_rows(folder / "rows.csv", [qa(index=0, answer=text)]), evaluating=True).rows
    assert answers(data) == [text] and data.column_names == ["messages"]


@pytest.mark.parametrize("cells", [{"answers": []}, {"answers": ["", " "]}, {"answers": None}, {"answer": [1, 2]}])
def test_a_row_without_a_usable_answer_is_named(folder, cells):
    with pytest.raises(ValueError, match=f"row 1.*field '{next(iter(cells))}'"):
        read_data(write_rows(folder / "rows.jsonl", [ASKING | cells]), evaluating=True)


def test_the_accepted_answers_count_in_the_fingerprint():
    first, second = (read_data([{"question": "What?", "answers": ["pear", other]}]) for other in ("fig", "plum"))
    assert first.content_fingerprint != second.content_fingerprint and second.rows[0]["accepted"][1] == "plum"


def wrapped(**row):
    return {"dataset_name": "made up", "dataset_version": "1", "data": [{"question": "What?", **row}]}


PUBLISHED = {
    "DocVQA": (wrapped(questionId=1, image="documents/a.png", answers=["A pear."], docId=2), "documents/a.png"),
    "InfographicVQA": (wrapped(image_local_name="7.jpeg", image_url="gone.jpeg", answers=["A pear."]), "7.jpeg"),
    "TextVQA": (wrapped(image_id="00ab", image_classes=["Fruit"], answers=TEN), "train_images/00ab.jpg"),
    "TextVQA on the Hub": (wrapped(image_id="00ab", image_classes=[], image="a.png", answers=TEN), "a.png"),
    "ChartQA": ([{"imgname": "41.png", "query": "What?", "label": "A pear."}], "png/41.png"),
    "ChartQA on the Hub": (
        [{"image": "a.png", "query": "What?", "label": ["A pear."], "human_or_machine": 0}],
        "a.png",
    ),
    "POPE": ({"question_id": 1, "image": "a.jpg", "text": "What?", "label": "A pear."}, "a.jpg"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_benchmarks_file_is_read_as_published(name, tmp_path):
    document, picture = PUBLISHED[name]
    file = write(tmp_path / "data" / "rows.json", json.dumps(document))
    save_picture(file.parent / picture, PEAR)
    assert seen(load_conversations(file)) == seen(read_data(file, evaluating=True).rows) == [ASKED]
    assert seen([{"messages": row.messages} for row in read_prompts(file)]) == [ASKED[:1]]


def test_a_benchmarks_pictures_may_lie_elsewhere_and_the_users_names_come_first(tmp_path):
    row = {"imgname": "41.png", "query": "What?", "label": "A fig.", "mine": "A pear."}
    root = save_picture(tmp_path / "charts" / "41.png", PEAR).parent
    file = write_rows(tmp_path / "data" / "rows.json", [row])
    assert seen(load_conversations(file, image_root=root, columns={"answer": "mine"})) == [ASKED]


def test_vlmevalkits_table_names_pictures_by_row_and_lists_its_answers(tmp_path):
    code = "What is printed?\nfor x in y:\n\tprint(x)\t# all"
    rows = [
        {"index": 1, "image": 30, "question": "What?", "answer": ["pear", "a pear"], "split": "dev"},
        {"index": 2, "image": encoded(PLUM, "GIF"), "question": code, "answer": ["it's"], "split": "dev"},
        {"index": 3, "image": 2, "question": "What?", "answer": "plum", "split": "dev"},
        {"index": 4, "image": 40, "question": "Which?", "answer": "007", "split": "dev"},
        {"index": 30, "image": encoded(PEAR), "question": "What?", "answer": ["pear", "fig"], "split": "train"},
        {"index": 40, "image": [encoded(PLUM), encoded(PEAR, "PNG")], "question": "?", "answer": "1", "split": "train"},
    ]
    file = saved_by_pandas(tmp_path / "bench.tsv", rows)
    data = read_data(file, evaluating=True).rows
    prompts = [(PEAR, "What?"), (PLUM, code), (PLUM, "What?"), (PLUM, PEAR, "Which?")]
    assert [conversation[0][1:] for conversation in seen(data)] == prompts
    assert answers(data) == ["pear", "it's", "plum", "007"] and data[0]["accepted"] == ["pear", "a pear"]
    assert answers(load_conversations(file)) == ["pear", "1"]
    assert next(read_prompts(file)).columns["image"] == "30"


def test_headers_in_another_case_and_whole_numbers_with_a_point_change_nothing(folder):
    rows = [{"Index": 1, "Image": encoded(PEAR)}, {"Index": 2, "Image": 1.0}]
    table = saved_by_pandas(folder / "bench.tsv", [row | {"Question": "What?", "Answer": "A pear."} for row in rows])
    chart = write_rows(folder / "charts.csv", [{"ImgName": "pear.jpg", "Query": "What?", "Label": "A pear."}])
    assert seen(load_conversations(table)) + seen(load_conversations(chart)) == [ASKED] * 3


def test_an_index_that_no_row_has_is_a_bad_row(tmp_path):
    rows = [{"index": 1, "image": 9, "question": "What?", "answer": "A pear."}]
    with pytest.raises(ValueError, match=r"row 1 .*field 'image'.*9"):
        load_conversations(saved_by_pandas(tmp_path / "bench.tsv", rows))


@pytest.mark.parametrize("prompt", ["prompt", "question", "query", "instruction"])
def test_the_columns_of_a_preference_may_have_other_names(prompt):
    rows = [{prompt: "What?", "good": "A pear.", "bad": "A fig."}]
    data = load_conversations(rows, columns={"chosen": "good", "rejected": "bad"})
    assert seen(data) == [[("user", "What?"), ("assistant", "A pear.")]]
    assert seen([{"messages": data[0]["rejected"]}]) == [[("assistant", "A fig.")]]
