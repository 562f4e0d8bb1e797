import base64
import csv
import io
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from mm_models.data.load import load_conversations
from mm_models.processing.images import read_picture
from mm_models.processing.messages import read_conversation

# A picture is told by its size.
PEAR, PLUM = (40, 20), (10, 30)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "mm_models"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data [1]"
    save_picture(folder / "pear.jpg", PEAR)
    save_picture(folder / "pics" / "plum.png", PLUM)
    return folder


def save_picture(path, size, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path, **options)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_rows(path, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".jsonl":
        return write(path, "".join(json.dumps(row) + "\n" for row in rows))
    if path.suffix == ".json":
        return write(path, json.dumps(rows, indent=2))
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(str(path))
        return path
    text = io.StringIO()
    writer = csv.DictWriter(text, names, delimiter="\t" if path.suffix == ".tsv" else ",")
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in rows)
    return write(path, text.getvalue())


def seen(rows):
    """What the processor is given: for each message, its role and then its texts and its pictures' sizes."""
    return [
        [
            (message.role, *(p if isinstance(p, str) else read_picture(p.source).size for p in message.parts))
            for message in read_conversation(row["messages"])
        ]
        for row in rows
    ]


def answers(rows):
    return [conversation[-1][1] for conversation in seen(rows)]


def chat(*contents, **columns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)], **columns}


def sharegpt(*values, **columns):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": v} for i, v in enumerate(values)], **columns}


def text(words):
    return {"type": "text", "text": words}


def qa(**changes):
    return {"image": "pear.jpg", "question": "What?", "answer": "A pear."} | changes


def pointing(points):
    return {"image": "pear.jpg", "label": "pips", "points": points}


ASKED = [("user", PEAR, "What?"), ("assistant", "A pear.")]
CAPTIONED = [("user", PEAR, "Describe this image."), ("assistant", "A pear.")]
FORMS = {
    "markers": (chat("<image>What?", "A pear.", images=["pear.jpg"]), ASKED),
    "typed parts": (chat([{"type": "image"}, text("What?")], [text("A pear.")], images=["pear.jpg"]), ASKED),
    "picture in its part": (chat([{"type": "image", "path": "pear.jpg"}, text("What?")], [text("A pear.")]), ASKED),
    "text only": (
        chat("Hi", " Hello\n", "Bye", "Bye"),
        [("user", "Hi"), ("assistant", " Hello\n"), ("user", "Bye"), ("assistant", "Bye")],
    ),
    "marker as text": (chat([text("<image>?")], [text("A tag.")]), [("user", "<image>?"), ("assistant", "A tag.")]),
    "picture answer": (
        chat("Draw", "Here:<image>", images=["pear.jpg"]),
        [("user", "Draw"), ("assistant", "Here:", PEAR)],
    ),
    "llava": (sharegpt("<image>\nWhat?", "A pear.", image="pear.jpg", id="7", source="coco"), ASKED),
    "sharegpt": (
        sharegpt("<image> or <image>?", "Both.", images=["pear.jpg", "pics/plum.png"], system="Be brief."),
        [("system", "Be brief."), ("user", PEAR, " or ", PLUM, "?"), ("assistant", "Both.")],
    ),
    "question": (qa(), ASKED),
    "caption": ({"image": "pear.jpg", "text": "A pear."}, CAPTIONED),
    "editing": (
        {"source": "pear.jpg", "instruction": "Make it a plum", "target": "pics/plum.png"},
        [("user", PEAR, "Make it a plum"), ("assistant", PLUM)],
    ),
    "pointing": (
        pointing([[30, 5], [10, 15]]),
        [
            ("user", PEAR, "Point to pips"),
            ("assistant", '<points x1="25.0" y1="75.0" x2="75.0" y2="25.0" alt="pips">pips</points>'),
        ],
    ),
    "nothing to point at": (pointing([]), [("user", PEAR, "Point to pips"), ("assistant", "There are none.")]),
}
ROWS, EXPECTED = (list(column) for column in zip(*FORMS.values(), strict=True))


# Forms


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_file_type(folder, form, suffix):
    row, expected = FORMS[form]
    data = load_conversations(write_rows(folder / f"rows.{suffix}", [row]), "caption")
    assert data.column_names == ["messages"]
    assert seen(data) == [expected]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_all_forms_share_a_file(folder, suffix):
    assert seen(load_conversations(write_rows(folder / f"rows.{suffix}", ROWS), "caption")) == EXPECTED


def test_captions_need_a_task_and_can_teach_drawing(folder):
    file = write_rows(folder / "rows.csv", [{"image": "pear.jpg", "text": "A pear."}])
    assert seen(load_conversations(file, "draw")) == [[("user", "A pear."), ("assistant", PEAR)]]
    with pytest.raises(ValueError, match="'caption' or 'draw'"):
        load_conversations(file)
    with pytest.raises(ValueError, match="Unknown task 'drew'"):
        load_conversations(file, "drew")


@pytest.mark.parametrize(
    "points", [[10, 15], {"x": 10, "y": 15}, [{"x": 10.0, "y": 15}], {"x": [10], "y": [15]}, "[(10, 15)]"]
)
def test_ways_to_write_a_point(folder, points):
    data = load_conversations(write_rows(folder / "rows.jsonl", [pointing(points)]))
    assert answers(data) == ['<point x="25.0" y="75.0" alt="pips">pips</point>']


def test_points_count_on_the_upright_picture(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_picture(folder / "pear.jpg", PEAR, exif=exif)
    data = load_conversations(write_rows(folder / "rows.jsonl", [pointing([[10, 30]])]))
    assert answers(data) == ['<point x="50.0" y="75.0" alt="pips">pips</point>']


def test_columns_map_our_names_to_the_users(folder):
    file = write_rows(folder / "rows.csv", [qa(image="id-7", Photo="pear.jpg", answer="No", caption="A pear.")])
    assert seen(load_conversations(file, "caption", columns={"image": "photo", "text": "caption"})) == [CAPTIONED]
    with pytest.raises(ValueError, match="Unknown name 'photo'"):
        load_conversations(file, columns={"photo": "image"})
    with pytest.raises(ValueError, match=r"names 'reply', but .* has only .*'caption'"):
        load_conversations(file, columns={"image": "Photo", "answer": "reply"})


# Files as people save them

TYPED = ["007", "NA", "None", "null", "1.50", "1e3", "True", "2024-01-02", "nan", "Grüße, 梨"]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv", "parquet"])
def test_answers_read_as_typed(folder, suffix):
    for values in (TYPED, ["007"], ["2024-01-02"]):
        file = write_rows(folder / f"rows.{suffix}", [qa(answer=value) for value in values])
        assert answers(load_conversations(file)) == values


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffimage,question,answer\r\npear.jpg,What?,A pear.\r\n"),
        ("a.csv", "\n\nimage,question,answer\n\n,,\npear.jpg,What?,A pear.\n  \n"),
        ("a.csv", "image;question;answer\rpear.jpg;What?;A pear."),
        ("a.csv", "sep=;\nimage;question;answer;;\npear.jpg;What?;A pear.;;\n"),
        ("a.CSV", 'Image, QUESTION , Answer\npear.jpg, "What?", A pear. \n'),
        ("a.csv", ",image,question,answer\n0,.\\pear.jpg,What?,A pear.\n"),
        ("a.jsonl", f"\ufeff\r\n{json.dumps(qa())}\r\n\r\n"),
        ("a.jsonl", json.dumps([qa()], indent=1)),
        ("a.json", json.dumps({key.title(): value for key, value in qa().items()})),
        ("a.json", "\ufeff" + json.dumps(qa(), indent=1)),
    ],
)
def test_untidy_files_read_like_clean_ones(folder, name, content):
    assert seen(load_conversations(write(folder / name, content))) == [ASKED]


def test_json_numbers_keep_their_digits(folder):
    file = write(folder / "a.jsonl", '{"image": "pear.jpg", "question": "Price?", "answer": 1.50}')
    assert answers(load_conversations(file)) == ["1.50"]


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text("a7,;\t|\"'\\\n é\u2028<>[]", min_size=1).map(str.strip).filter(bool),
    st.sampled_from(["csv", "tsv", "jsonl"]),
)
def test_any_answer_survives_a_file(folder, answer, suffix):
    file = write_rows(folder / f"rows.{suffix}", [qa(answer=answer)] * 2)
    assert answers(load_conversations(file)) == [answer] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"image,text\npear.jpg,caf\xe9", "not UTF-8"),
        ("a.csv", b"image,text\n\npear.jpg,Ripe, green", r"row 1 \(line 3\): It has 3 cells"),
        ("a.csv", b"image,text,\npear.jpg,Ripe, green", "It has 3 cells"),
        ("a.csv", b'image,text\npear.jpg,"Ripe\npear.jpg,Green', "line 2: A cell starts with a quote"),
        ("a.csv", b"image,text,text\npear.jpg,a,b", "two columns named 'text'"),
        ("a.csv", b"image,text,Text\npear.jpg,a,b", "field 'text': The row also has 'Text'"),
        ("a.csv", b"image,text\n", "has no rows"),
        ("a.json", b"", "has no rows"),
        ("a.json", b'[\n{"a": 1}\n{"a": 2}]', "line 3: Not valid JSON"),
        ("a.jsonl", b'\n{"a": ', r"row 1 \(line 2\): Not valid JSON"),
        ("a.json", b"// Fruit\n[\n{}\n]", "line 1: Not valid JSON.*one list of rows"),
        ("a.csv", b"Fruit\nimage,text\npear.jpg,Ripe", "The header must come first"),
        ("a.json", b"[3]", "row 1: A row must be a JSON object"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.xlsx", b"PK", "ends in one of"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_conversations(folder / name, "caption")


# Bad rows


@pytest.mark.parametrize(
    ("row", "field", "cause"),
    [
        (qa(image="gone.jpg"), "image", r"gone\.jpg: there is no such file"),
        (qa(image="cut.jpg"), "image", r"cut\.jpg.*[Tt]runcated"),
        (qa(image="rows.jsonl"), "image", "not a picture"),
        (qa(image="pics"), "image", "pics"),
        (qa(image=True), "image", "Expected a picture"),
        (qa(image=None), "image", "empty"),
        (qa(image=[]), "image", "empty"),
        (qa(answer=" "), "answer", "empty"),
        (qa(answer=float("nan")), "answer", "empty"),
        (qa(question=None), "question", "empty"),
        (qa(answer=["a", "b"]), "answer", "Expected text, but got list"),
        (qa(answer="\ud800"), "answer", "not valid Unicode"),
        ({"photo": "pear.jpg", "question": "What?", "answer": "A pear."}, "image", "no such column.*'photo'"),
        (chat("<image><image>", "Two", images=["pear.jpg"]), "images", "2 <image> marker.*1 picture"),
        (chat("What?", "A pear.", images=["pear.jpg"]), "images", "0 <image> marker.*1 picture"),
        (chat("<image>", "A pear."), "messages", "1 <image> marker.*0 picture"),
        (chat("<image>", "A pear.", images=[None]), "images", "Expected a picture"),
        (chat("Hi"), "messages", "no answer"),
        (chat(), "messages", "no answer"),
        (chat("Hi", ""), "messages", "Message 2, the answer, is empty"),
        (chat("Hi", None), "messages", "no 'content' in message 2"),
        (chat([{"type": "imgae"}], "Hi"), "messages", "'imgae'"),
        (chat([{"type": "image", "base64": ["a"]}], "Hi"), "messages", "base64"),
        (chat([{"type": "image", "path": "gone.jpg"}], "Hi"), "messages", r"gone\.jpg"),
        ({"messages": "Hi there"}, "messages", "Expected a list"),
        ({"messages": ["Hi"]}, "messages", "Expected a dict"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "messages", "no user message"),
        ({"conversations": [{"from": "bot", "value": "Hi"}]}, "conversations", "Unknown role 'bot'"),
        ({"source": "pear.jpg", "instruction": "Go", "target": ["pear.jpg"] * 2}, "target", "one picture"),
        ({"source": "pear.jpg", "target": "pear.jpg"}, "instruction", "no such column"),
        (pointing([[41, 5]]), "points", r"\(41, 5\) is outside the picture, which is 40x20"),
        (pointing([[1, 2, 3]]), "points", "Expected points"),
        (pointing([[True, None]]), "points", "Expected points"),
        (pointing(None), "points", "empty"),
    ],
)
def test_a_bad_row_is_named_by_file_row_and_field(folder, cache, row, field, cause):
    (folder / "cut.jpg").write_bytes((folder / "pear.jpg").read_bytes()[:-200])
    with pytest.raises(ValueError, match=rf"rows\.jsonl, row 2 \(line 2\), field '{field}': .*{cause}"):
        load_conversations(write_rows(folder / "rows.jsonl", [qa(), row, qa()]))
    assert not list(cache.iterdir())


def test_unknown_columns_are_listed(folder):
    with pytest.raises(ValueError, match=r"row 1 \(line 2\): The columns \['a', 'b'\] fit none"):
        load_conversations(write(folder / "rows.csv", "a,b\n1,2"))


def test_bad_rows_are_reported_together_up_to_a_limit(folder):
    rows = [qa()] * 100 + [qa(image=f"{number}.jpg") for number in range(100)]
    with pytest.raises(ValueError, match=r"(?s)row 101 .*row 120 .*Stopped checking after 20 bad rows") as error:
        load_conversations(write_rows(folder / "rows.csv", rows))
    assert len(str(error.value).splitlines()) == 21


json_values = st.recursive(
    st.sampled_from([None, True, 3, "", "pear.jpg", "<image>", "user", "assistant", "image", "text", "[", "[]", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "url", "path", "bytes", "x", "y"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.sampled_from([(row, name) for row in ROWS for name in row]), json_values)
def test_any_value_in_any_field_is_read_or_named(folder, place, value):
    row, name = place
    try:
        data = load_conversations(write_rows(folder / "rows.jsonl", [row | {name: value}]), "caption")
    except ValueError as error:
        assert "rows.jsonl, row 1 (line 1)" in str(error)
    else:
        assert seen(data)[0][-1][0] == "assistant"


# Sources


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


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_with_metadata(folder, name):
    write_rows(folder / name, [{"file_name": "pear.jpg", "text": "A pear."}])
    write(folder / "settings.json", "{}")
    assert seen(load_conversations(folder, "caption")) == [CAPTIONED]


def test_a_folder_of_pictures_beside_text_files(folder):
    write(folder / "pear.txt", "\ufeffA pear.\r\n")
    write(folder / "pear.json", "{}")
    write(folder / "._pear.jpg", "left by macOS")
    with pytest.raises(ValueError, match=r"row 2 \(pics.plum.png\), field 'text': There is no plum.txt"):
        load_conversations(folder, "draw")
    write(folder / "pics" / "plum.TXT", "007")
    write(folder / "fig.txt", "A fig.")
    with pytest.warns(UserWarning, match=r"fig\.txt"):
        data = load_conversations(folder, "draw")
    assert seen(data) == [[("user", "A pear."), ("assistant", PEAR)], [("user", "007"), ("assistant", PLUM)]]


@pytest.mark.parametrize("layout", ["{}.jsonl", "data/{}-00000-of-00001.parquet", "{}/metadata.csv", "{}/train.txt"])
def test_splits_of_a_folder(folder, tmp_path, layout):
    root = tmp_path / "set"
    for split in ("train", "test"):
        file = write(root / layout.format(split), split)
        if file.suffix == ".txt":
            save_picture(file.with_suffix(".jpg"), PEAR)
        else:
            write_rows(file, [{"image": str(folder / "pear.jpg"), "text": split}])
    assert answers(load_conversations(root, "caption")) == ["train"]
    assert answers(load_conversations(root, "caption", split="test")) == ["test"]
    with pytest.raises(ValueError, match=r"no split 'validation'.*test, train"):
        load_conversations(root, "caption", split="validation")


def labelled(folder, labels=(1, 0)):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["plum", "pear"])})
    images = [{"bytes": (folder / name).read_bytes(), "path": "x"} for name in ("pear.jpg", "pics/plum.png")]
    return datasets.Dataset.from_dict({"image": images, "label": list(labels)}, features)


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


# The result


@pytest.fixture
def mixed(folder):
    from_file = load_conversations(write_rows(folder / "rows.jsonl", ROWS), "caption")
    embedded = load_conversations(labelled(folder).select([0]), "draw", columns={"text": "label"})
    return datasets.concatenate_datasets([from_file, embedded]), [*EXPECTED, [("user", "pear"), ("assistant", PEAR)]]


def test_the_result_survives_what_users_do_to_data_sets(mixed, tmp_path):
    data, expected = mixed
    assert seen(data.select([13, 2]).flatten_indices()) == [expected[13], expected[2]]
    halves = data.shuffle(seed=0).train_test_split(0.5, seed=0)
    assert sorted(seen([*halves["train"], *halves["test"]]), key=str) == sorted(expected, key=str)
    data.to_parquet(str(tmp_path / "again.parquet"))
    copies = [pickle.loads(pickle.dumps(data)), data.map(dict), load_conversations(data)]
    for copy in (data, *copies, load_conversations(tmp_path / "again.parquet")):
        assert seen(copy) == expected


@pytest.mark.slow
def test_the_result_reaches_spawned_workers(mixed):
    data, expected = mixed
    loader = DataLoader(data, batch_size=4, num_workers=1, collate_fn=list, multiprocessing_context="spawn")
    assert seen(row for batch in loader for row in batch) == expected


def test_nothing_is_stale_even_when_size_and_time_are_unchanged(folder, cache):
    def rewrite(path, change):
        before = path.stat()
        change(path)
        assert path.stat().st_size == before.st_size
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def with_colour(row):
        return {"red": read_picture(row["messages"][0]["content"][0]["image"]).getpixel((0, 0))[0]}

    Image.new("RGB", PEAR, "red").save(folder / "a.bmp")
    file = write_rows(folder / "rows.csv", [qa(image="a.bmp", answer="one")])
    first, again = load_conversations(file), load_conversations(file)
    assert first.cache_files == again.cache_files and len(list(cache.iterdir())) == 1
    assert first.map(with_colour)[0]["red"] == 255
    rewrite(folder / "a.bmp", Image.new("RGB", PEAR, "blue").save)
    assert load_conversations(file).map(with_colour)[0]["red"] == 0
    rewrite(file, lambda path: write_rows(path, [qa(image="a.bmp", answer="two")]))
    assert (answers(load_conversations(file)), answers(first)) == (["two"], ["one"])
    rewrite(folder / "a.bmp", lambda path: path.write_bytes(bytes(path.stat().st_size)))
    with pytest.raises(ValueError, match=r"a\.bmp"):
        load_conversations(file)


def test_memory_does_not_grow_with_embedded_pictures(folder, monkeypatch):
    monkeypatch.setattr("mm_models.data.store.BATCH_BYTES", 2**18)
    picture = save_picture(folder / "big.bmp", (100, 100)).read_bytes()
    peaks = []
    for count in (200, 800):
        file = write_rows(folder / "rows.parquet", [qa(image=picture)] * count)
        tracemalloc.start()
        data = load_conversations(file)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(data) == count and len(pickle.dumps(data)) < len(picture)
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.slow
def test_datasets_is_needed_only_when_reading():
    code = """
import sys
sys.modules["datasets"] = sys.modules["pyarrow"] = None
from mm_models.data.load import load_conversations
load_conversations("train.jsonl")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Reading a data set needs datasets. Install the 'train' extra" in result.stderr
