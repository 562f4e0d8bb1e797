import base64
import datetime
import re
import unicodedata
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from mm_models.data.load import load_conversations
from mm_models.data.rows import read_prompts
from mm_models.processing.images import read_picture
from tests.data.helpers import (
    ASKED,
    CAPTIONED,
    PEAR,
    PLUM,
    answers,
    chat,
    labelled,
    qa,
    save_picture,
    seen,
    text,
    write_rows,
)


def test_paths_start_at_the_file_or_at_image_root(folder, tmp_path, monkeypatch):
    write_rows(folder / "rows.csv", [qa()])
    write_rows(tmp_path / "rows.csv", [qa()])
    monkeypatch.chdir(tmp_path)
    loaded = [load_conversations(f"{folder.name}/rows.csv"), load_conversations("rows.csv", image_root=folder.name)]
    monkeypatch.chdir(folder / "pics")
    assert [seen(data) for data in loaded] == [[ASKED], [ASKED]]


def test_pictures_given_as_urls(folder):
    inline = "data:image/jpeg;base64," + base64.b64encode((folder / "pear.jpg").read_bytes() + bytes(200_000)).decode()
    part = {"type": "image_url", "image_url": {"url": inline}}
    rows = [qa(image=inline), qa(image=(folder / "pear.jpg").as_uri()), chat([part, text("What?")], "A pear.")]
    assert seen(load_conversations(write_rows(folder / "rows.csv", rows))) == [ASKED] * 3


@pytest.mark.parametrize("route", ["dataset", "dict", "torch format", "parquet", "saved", "hub"])
def test_embedded_pictures_keep_their_bytes_and_classes_read_as_names(folder, monkeypatch, route):
    source = labelled(folder)
    splits = datasets.DatasetDict(test=source.select([1]), train=source)
    if route == "dict":
        source = splits
    elif route == "torch format":
        source = source.with_format("torch")
    elif route == "parquet":
        source.to_parquet(str(source := folder / "rows.parquet"))
    elif route == "saved":
        splits.save_to_disk(str(source := folder.parent / "saved"))
    elif route == "hub":
        monkeypatch.setattr(datasets, "load_dataset", lambda name, split: {("org/fruit", None): splits}[name, split])
        source = "org/fruit"
    data = load_conversations(source, "caption", columns={"text": "label"})
    assert answers(data) == ["pear", "plum"]
    assert data[0]["messages"][0]["content"][0]["image"]["bytes"] == (folder / "pear.jpg").read_bytes()


def test_a_missing_class_is_a_bad_row(folder):
    with pytest.raises(ValueError, match=r"row 2 \(index 1\), field 'label': It is empty"):
        load_conversations(labelled(folder, (0, -1)), "caption", columns={"text": "label"})


def test_a_datasets_selection_and_transform_are_honoured(folder):
    def turned(batch):
        return {"image": [image.rotate(90, expand=True) for image in batch["image"]], "text": batch["label"]}

    source = labelled(folder).select([1])
    assert answers(load_conversations(source, "draw", columns={"text": "label"})) == [PLUM]
    assert seen(load_conversations(source.with_transform(turned), "draw")) == [[("user", "0"), ("assistant", (30, 10))]]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets has no Json columns")
def test_a_dataset_with_json_content(folder):
    features = datasets.Features(messages=datasets.List(datasets.Json()), images=datasets.List(datasets.Image()))
    row = chat([{"type": "image"}, text("What?")], "A pear.", images=[str(folder / "pear.jpg")])
    assert seen(load_conversations(datasets.Dataset.from_list([row], features))) == [ASKED]


def test_a_hub_split_is_passed_on_and_a_missing_source_is_named(folder, monkeypatch):
    def load_dataset(name, split):
        if (name, split) != ("org/fruit", "test[:1]"):
            raise datasets.exceptions.DatasetNotFoundError("not on the Hub")
        return datasets.Dataset.from_list([qa()])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert seen(load_conversations("org/fruit", split="test[:1]", image_root=folder)) == [ASKED]
    with pytest.raises(FileNotFoundError, match=r"no file or folder 'org/frut'.*not on the Hub"):
        load_conversations("org/frut")
    for missing in ("data/trian.jsonl", "./org/fruit", Path("org/fruit"), ""):
        with pytest.raises(FileNotFoundError, match=r"no file or folder '[^']*'\.$"):
            load_conversations(missing)


@pytest.mark.parametrize(("written", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_finds_its_file_in_either_spelling(folder, written, stored):
    save_picture(folder / unicodedata.normalize(written, "été") / unicodedata.normalize(stored, "café.jpg"), PEAR)
    file = write_rows(folder / "rows.csv", [qa(image=unicodedata.normalize(written, "été/café.jpg"))])
    assert seen(load_conversations(file)) == [ASKED]


@pytest.mark.parametrize("route", ["dots", "absolute", "url", "link", "folder link"])
def test_a_picture_outside_the_data_needs_its_folder_named(folder, tmp_path, route):
    private = save_picture(tmp_path / "private" / "deep" / "passport.jpg", PEAR)
    (folder / "link.jpg").symlink_to(private)
    (folder / "linked").symlink_to(private.parent)
    names = {"dots": "../private/deep/passport.jpg", "absolute": str(private), "url": private.as_uri()}
    image = (names | {"link": "link.jpg", "folder link": "linked/passport.jpg"})[route]
    file = write_rows(folder / "rows.csv", [qa(image=image)])
    remedy = f'outside the data\'s folder.*image_root="{re.escape(str(private.parent))}"'
    with pytest.raises(ValueError, match=remedy):
        load_conversations(file)
    [row] = read_prompts(file, check_pictures=False)
    assert re.search(remedy, row.error) and row.messages is None
    for image_root in (private.parent, tmp_path / "private", [folder, private.parent]):
        assert seen(load_conversations(file, image_root=image_root)) == [ASKED]


def test_pictures_that_the_user_named_need_no_image_root(folder, tmp_path, monkeypatch):
    file = write_rows(folder / "rows.csv", [qa(image="pics/../pear.jpg"), qa(image=str(folder / "pear.jpg"))])
    (tmp_path / "linked data").symlink_to(folder)
    (link := folder / "pics" / "link.jpg").symlink_to(folder / "pear.jpg")
    monkeypatch.chdir(folder / "pics")
    assert seen(load_conversations(file)) == seen(load_conversations(tmp_path / "linked data")) == [ASKED] * 2
    assert seen(load_conversations([qa(image=folder / "pear.jpg")])) == [ASKED]
    assert [row.error for row in read_prompts(link)] == [None]
    assert "outside" in next(read_prompts(folder / "pics")).error
    with pytest.raises(ValueError, match="outside"):
        load_conversations([qa(image="../pear.jpg")])


@pytest.mark.parametrize("container", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_rows_in_memory_with_pictures_or_none(folder, container):
    picture = Image.open(folder / "pics" / "plum.png")
    assert seen(load_conversations(container([qa(image=picture, answer=7)]))) == [
        [("user", PLUM, "What?"), ("assistant", "7")]
    ]
    assert np.array_equal(read_picture(next(read_prompts(container([qa(image=picture)]))).images[0]), picture)
    alone = container([{"question": "What?", "answer": "A pear."}])
    assert seen(load_conversations(alone)) == [[("user", "What?"), ASKED[1]]]
    mixed = container([qa(image=picture), qa(image=None)])
    with pytest.raises(ValueError, match=r'row 2 .*It is empty.*columns={"prompt": "question"}'):
        load_conversations(mixed)
    assert seen(load_conversations(mixed, columns={"prompt": "question"}))[1][0] == ("user", "What?")


def test_what_pandas_makes_of_values(folder):
    rows = [chat("<image>What?", "A pear.", images=[str(folder / "pear.jpg")])]
    assert seen(load_conversations(pd.read_parquet(write_rows(folder / "rows.parquet", rows)))) == [ASKED]
    frame = pd.DataFrame({"question": ["What?"], "answer": np.float32([0.1]), "system": pd.array([None], "string")})
    assert seen(load_conversations(frame.set_index("question"))) == [[("user", "What?"), ("assistant", "0.1")]]
    assert seen(load_conversations([qa(image=np.zeros((20, 40, 3), np.uint8))])) == [ASKED]


def test_a_list_of_pictures_prompts_or_conversations(folder):
    rows = read_prompts([folder / "pear.jpg", Image.new("RGB", PEAR), "Hi", chat("Hi")["messages"]])
    assert seen({"messages": row.messages} for row in rows) == [CAPTIONED[:1]] * 2 + [[("user", "Hi")]] * 2


@pytest.mark.parametrize("name", ["scan.tiff", "scan.pdf"])
def test_every_page_of_a_document_is_in_the_prompt(folder, name):
    Image.new("RGB", PEAR).save(folder / name, save_all=True, append_images=[Image.new("RGB", PLUM)], resolution=144)
    file = write_rows(folder / "rows.jsonl", [qa(image=name), chat("<image>What?", "A pear.", images=[name])])
    assert seen(load_conversations(file)) == [[("user", PEAR, PLUM, "What?"), ASKED[1]]] * 2
    with pytest.raises(ValueError, match="Expected one picture, but got 2"):
        load_conversations([{"image": folder / name, "text": "Two pages"}], "draw")


def test_parquet_types(folder):
    def answer(values, kind):
        table = pa.Table.from_pylist([qa()]).drop_columns("answer").append_column("answer", pa.array(values, kind))
        tags = pa.array([[("ripe", 1)]], pa.map_(pa.string(), pa.int8()))
        parquet.write_table(table.append_column("tags", tags), folder / "rows.parquet")
        return answers(load_conversations(folder / "rows.parquet"))[0]

    assert answer([0.1], pa.float32()) == "0.1"
    assert answer([datetime.date(2024, 1, 2)], pa.date32()) == "2024-01-02"
    assert answer([{"total": 0.1}], pa.struct({"total": pa.float32()})) == '{"total": 0.1}'
    assert answer([[("total", 0.1)]], pa.map_(pa.string(), pa.float32())) == '{"total": 0.1}'
