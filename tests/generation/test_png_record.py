import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from mm_models.errors import InputError
from mm_models.generation.png_record import (
    CHUNK_NAME,
    FIELD_TYPES,
    DrawingRecord,
    SourceImage,
    parse_record,
    read_record,
    save_png,
)

IMAGE = Image.new("RGB", (3, 2), "red")
VALID = {"format": 2, "model": "a/b", "prompt": "a pear", "seed": 0}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(["sha256", "path", "width"]), values),
    max_leaves=4,
)


def with_text(path, text):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(CHUNK_NAME, text)
    IMAGE.save(path, pnginfo=chunks)
    return path


@given(prompt=st.text(), seed=st.integers(0, 2**62), scale=st.floats(0, 20))
def test_a_record_comes_back_as_it_was(tmp_path_factory, prompt, seed, scale):
    path = tmp_path_factory.getbasetemp() / "recorded.png"
    record = DrawingRecord("modèle", prompt, seed, {"guidance_scale": scale}, (SourceImage.of(IMAGE, "/a b.jpg"),))
    record = replace(record, bits="fp8", revision="a" * 40, count=2, best_of=4)
    save_png(IMAGE, path, record)
    assert json.loads(Image.open(path).info[CHUNK_NAME])["format"] == 2  # which a reader of version 1 declines
    assert read_record(path) == record
    assert Image.open(path).tobytes() == IMAGE.tobytes()


def test_a_record_of_version_1_opens_without_a_revision():
    stored = Path(__file__).parents[1] / "cli" / "drawn" / "bagel.png"  # by commit c89624b
    fields, record = json.loads(Image.open(stored).info[CHUNK_NAME]), read_record(stored)
    assert fields["format"] == 1 and (record.revision, record.best_of) == (None, None)
    assert all(getattr(record, name) == fields[name] for name in ("model", "prompt", "seed", "settings", "count"))


def test_a_record_is_found_after_the_pixels_too(tmp_path):
    content = with_text(tmp_path / "a.png", json.dumps(VALID)).read_bytes()
    text, pixels, end = (content.index(name) - 4 for name in (b"tEXt", b"IDAT", b"IEND"))
    (tmp_path / "a.png").write_bytes(content[:text] + content[pixels:end] + content[text:pixels] + content[end:])
    assert read_record(tmp_path / "a.png") == DrawingRecord("a/b", "a pear", 0)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "cannot be used"),
        pytest.param("[" * 100_000, "cannot be used", id="deep"),
        ("[]", "in place of an object"),
        (json.dumps(VALID | {"format": 3}), "A later mm_models"),
        (json.dumps(VALID | {"seed": True}), "'seed' is missing or of the wrong type"),
        (json.dumps(VALID | {"seed": 2**64}), "out of range"),
        (json.dumps(VALID | {"count": 10**9}), "out of range"),
        (json.dumps(VALID | {"best_of": 10**9}), "out of range"),
        (json.dumps(VALID | {"best_of": 2, "count": 3}), "out of range"),
        (json.dumps(VALID | {"revision": "../main"}), "no commit"),
        (json.dumps(VALID | {"model": "\x1b[2J"}), "control characters"),
        (json.dumps(VALID | {"settings": {"width": "64"}}), "'width'"),
    ],
)
def test_a_damaged_record_is_refused_with_the_cause(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read_record(with_text(tmp_path / "a.png", text))


def test_another_format_is_refused(tmp_path):
    IMAGE.save(tmp_path / "a.png", "JPEG")
    with pytest.raises(InputError, match="not a PNG"):
        read_record(tmp_path / "a.png")


@given(st.sampled_from(sorted(FIELD_TYPES)), JSON_VALUES)
def test_any_value_in_any_field_is_typed_or_refused(name, value):
    try:
        parse_record(json.dumps(VALID | {name: value}))
    except ValueError:
        return
    assert type(value) in FIELD_TYPES[name]
