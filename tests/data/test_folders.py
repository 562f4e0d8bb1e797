import os
from pathlib import Path

import pytest

from mm_models.data.load import load_conversations, read_data
from tests.data.helpers import CAPTIONED, PEAR, PLUM, answers, chat, save_picture, seen, write, write_rows


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_with_metadata(folder, name):
    write_rows(folder / name, [{"file_name": "pear.jpg", "text": "A pear."}])
    write(folder / "settings.json", "{}")
    assert seen(load_conversations(folder, "caption")) == [CAPTIONED]


def test_a_folder_of_pictures_beside_text_files(folder, caplog):
    write(folder / "pear.txt", "\ufeffA pear.\r\n")
    write(folder / "pear.json", "{}")
    write(folder / "._pear.jpg", "left by macOS")
    with pytest.raises(ValueError, match=r"row 2 \(pics.plum.png\), field 'text': There is no plum.txt"):
        load_conversations(folder, "draw")
    write(folder / "pics" / "plum.TXT", "007")
    write(folder / "fig.txt", "A fig.")
    data = load_conversations(folder, "draw")
    assert "fig.txt" in caplog.text
    assert seen(data) == [[("user", "A pear."), ("assistant", PEAR)], [("user", "007"), ("assistant", PLUM)]]


@pytest.mark.parametrize("layout", ["{}.jsonl", "data/{}-00000-of-00001.parquet", "{}/metadata.csv", "{}/train.txt"])
def test_splits_of_a_folder(folder, tmp_path, layout):
    root = tmp_path / "set"
    for split in ("train", "test"):
        file = write(root / layout.format(split), split)
        if file.suffix == ".txt":
            save_picture(file.with_suffix(".jpg"), PEAR)
        else:
            write_rows(file, [{"image": str(save_picture(root / "pear.jpg", PEAR)), "text": split}])
    assert answers(load_conversations(root, "caption")) == ["train"]
    assert answers(load_conversations(root, "caption", split="test")) == ["test"]
    assert answers(read_data(root, task="caption", evaluating=True).rows) == ["test"]
    with pytest.raises(ValueError, match=r"no split 'validation'.*test, train"):
        load_conversations(root, "caption", split="validation")


def rows_named(folder, *names):
    for name in names:
        write_rows(folder / name, [chat("Which file?", name)])


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        (["training.jsonl"], "testing.jsonl", "test"),
        (["train2017/rows.jsonl"], "val2017/rows.jsonl", "validation"),
        (["captions_train2017.json"], "captions_val2017.json", "val2017"),
        (["train.jsonl", "train2.jsonl"], "Test Set.csv", "test"),
        (["fruitTrain.csv"], "fruitValid.csv", "val"),
        (["contest.jsonl", "values.jsonl"], "dev.jsonl", "dev"),
    ],
)
def test_files_go_to_the_split_that_their_name_says(folder, told, train, other, split):
    rows_named(folder, *train, other)
    assert answers(load_conversations(folder)) == train
    assert f"train (read): {', '.join(str(Path(name)) for name in train)}" in told.text
    assert f"(not read): {Path(other)}" in told.text
    assert answers(load_conversations(folder, split=split)) == [other]


def test_captioned_pictures_go_to_the_split_that_their_folder_says(tmp_path, told):
    for name in ("test tube", "train2017", "val2017"):
        write(save_picture(tmp_path / "set" / name / "a.jpg", PEAR).with_suffix(".txt"), name)
    assert answers(load_conversations(tmp_path / "set", "caption")) == ["test tube", "train2017"]
    assert "validation (not read): 1 in val2017" in told.text


def test_a_file_that_is_left_out_or_may_be_a_copy_is_named(folder, caplog):
    rows_named(folder, "train.jsonl", "more.jsonl")
    assert answers(load_conversations(folder)) == ["train.jsonl"]
    assert "Left out more.jsonl" in caplog.text
    rows_named(folder, "train.csv")
    (folder / "more.jsonl").unlink()
    with pytest.raises(ValueError, match=r"train\.csv, train\.jsonl differ only in their suffix.*Name one"):
        load_conversations(folder)


@pytest.mark.parametrize("kind", ["rows", "captions"])
def test_a_file_is_read_once_however_it_is_reached(tmp_path, kind):
    root = tmp_path / "set"
    if kind == "rows":
        rows_named(root / "v2", "a.jsonl")
        os.link(root / "v2" / "a.jsonl", root / "copy.jsonl")
    else:
        write(save_picture(root / "v2" / "a.jpg", PEAR).with_suffix(".txt"), "a.jsonl")
    (root / "latest").symlink_to(root / "v2")
    (root / "v2" / "loop").symlink_to(root)
    assert answers(load_conversations(root, "caption")) == ["a.jsonl"]


def test_a_link_puts_a_file_in_the_test_split_only(folder):
    rows_named(folder, "a.jsonl", "b.jsonl")
    (folder / "test.jsonl").symlink_to(folder / "b.jsonl")
    assert answers(load_conversations(folder)) == ["a.jsonl"]


def test_a_runs_output_inside_the_folder_is_not_data(folder):
    rows_named(folder, "rows.jsonl", "sheet.scores.json", "out/finetune.json", "out/checkpoint-2/trainer_state.json")
    assert answers(load_conversations(folder)) == ["rows.jsonl"]
