import json
import shutil
from random import Random

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mm_models
from mm_models.data.load import load_conversations, read_data
from mm_models.data.rows import read_prompts
from mm_models.data.splits import split_rows
from tests.data.helpers import answers, chat, save_picture, write_rows


def marked(*splits):
    return [{"question": "Which?", "answer": split or "none", "split": split} for split in splits]


def scored(source):
    return answers(read_data(source, evaluating=True).rows)


@pytest.mark.parametrize("route", ["file", "folder", "shards", "list", "frame", "dataset"])
def test_rows_that_name_their_own_split(tmp_path, route):
    rows = marked("train", "val", "Test", "restval", "")
    write_rows(tmp_path / "shards" / "a.jsonl", rows[:2])
    write_rows(tmp_path / "shards" / "b.jsonl", rows[2:])
    sources = {"file": write_rows(tmp_path / "folder" / "rows.csv", rows), "list": rows, "frame": pd.DataFrame(rows)}
    source = (sources | {"dataset": datasets.Dataset.from_list(rows)}).get(route, tmp_path / route)
    assert answers(load_conversations(source)) == ["train", "restval", "none"]
    assert scored(source) == ["Test"]
    assert answers(load_conversations(source, split="validation")) == ["val"]
    assert len(list(read_prompts(source))) == len(load_conversations(source, columns={"split": None})) == 5
    with pytest.raises(ValueError, match=r"no split 'eval'.*train, val, Test"):
        load_conversations(source, split="eval")


def test_test_rows_are_trained_on_only_by_name():
    with pytest.raises(ValueError, match=r"no split 'train'\. Set `split` to one of: test"):
        load_conversations(marked("test"))
    assert answers(load_conversations(marked("test"), split="test")) == ["test"]


def test_other_ways_to_mark_a_test_row():
    rows = marked("train", "test_unseen", "testA") + [
        {"question": "Which?", "answer": name, "Subset": name} for name in ("test", "fruit")
    ]
    assert answers(load_conversations(rows)) == ["train", "fruit"]
    assert scored(rows) == ["test_unseen", "testA", "test"]


def test_evaluation_takes_test_and_else_validation_and_else_all(tmp_path):
    assert scored(marked("train", "dev")) == ["dev"]
    assert scored(marked("train", "")) == ["train", "none"]
    for name in ("train", "val", "test"):
        write_rows(tmp_path / "set" / f"{name}.jsonl", [chat("Which?", name)])
        assert scored(tmp_path / "set") == [name]
    assert scored(tmp_path / "set" / "train.jsonl") == ["train"]
    assert scored(
        datasets.DatasetDict({name: datasets.Dataset.from_list(marked(name)) for name in ("train", "test")})
    ) == ["test"]


def test_no_caption_of_a_trained_picture_is_held_out_even_under_another_name(folder):
    rows = []
    for number in range(10):
        shutil.copy(save_picture(folder / f"{number}.png", (8 + number, 8)), folder / f"copy-{number}.png")
        rows += [{"image": f"{number}.png", "captions": list("abcd")}, {"image": f"copy-{number}.png", "text": "e"}]
    subjects = read_data(write_rows(folder / "rows.jsonl", rows), task="caption").subjects
    trained, held_out = split_rows(subjects)
    assert len(trained) == 45 and len(held_out) == 5 and len({index // 5 for index in held_out}) == 1


def test_rows_without_pictures_are_linked_by_their_prompt():
    subjects = read_data([chat("Hi", "A"), chat("Bye", "A"), chat("Hi", "B")]).subjects
    assert split_rows(subjects, count=1) == ([0, 2], [1])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.frozensets(st.integers(0, 60), min_size=1, max_size=2), min_size=1, max_size=40), st.integers(0, 9))
def test_held_out_rows_share_no_picture_with_trained_rows(rows, seed):
    trained, held_out = split_rows(rows, seed=seed)
    assert trained and sorted(trained + held_out) == list(range(len(rows)))
    assert not any(rows[one] & rows[other] for one in trained for other in held_out)


@pytest.mark.parametrize(("rows", "count"), [(9, 0), (10, 1), (250, 25), (5000, 100)])
def test_unrelated_rows_are_held_out_as_saved_runs_held_them(rows, count):
    assert split_rows([[index] for index in range(rows)], seed=3)[1] == sorted(Random(3).sample(range(rows), count))


def test_rows_of_one_picture_cannot_be_held_out():
    assert split_rows([["a"]] * 20) == (list(range(20)), [])
    with pytest.raises(ValueError, match="none can be held out"):
        split_rows([["a"]] * 20, count=2)


def test_given_rows_are_scored_only_if_their_pictures_are_new(caplog):
    assert split_rows([["a"], ["b"]], [["b"], ["c"], ["c", "a"]]) == ([0, 1], [1])
    assert "2 held-out rows have a picture" in caplog.text
    with pytest.raises(ValueError, match="All held-out rows"):
        split_rows([["a"]], [["a"]])


def test_a_run_holds_out_whole_pictures_and_reads_no_test_row(checkpoint, tmp_path):
    rows = [
        {"image": Image.new("RGB", (8, 8), (number, 0, 0)), "captions": list("abcde"), "split": split}
        for number, split in enumerate(["train"] * 4 + ["test"])
    ]
    options = {"task": "caption", "max_new_tokens": 1, "longest_edge": 32, "arguments": {"max_steps": 1}}
    run = mm_models.finetune(rows, tmp_path / "out", model=checkpoint("smolvlm"), **options)
    data = json.loads((run.folder / "finetune.json").read_text())["data"]
    assert (data["rows"], data["held_out_rows"]) == (15, 5)
