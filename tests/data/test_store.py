import base64
import importlib
import os
import pickle
import shutil
import sys
import tracemalloc
from pathlib import Path

import datasets
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from mm_models.data.load import load_conversations, read_data
from mm_models.processing.images import read_picture
from tests.data.helpers import (
    EXPECTED,
    PEAR,
    ROWS,
    answers,
    chat,
    labelled,
    load,
    pointing,
    qa,
    save_picture,
    seen,
    write_rows,
)
from tests.processing.profiles import DISPLAY_P3


@pytest.fixture
def mixed(folder):
    from_file = load(write_rows(folder / "rows.jsonl", ROWS), "caption")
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


@pytest.mark.exhaustive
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


def test_datasets_is_needed_only_when_reading(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mm_models.data.")]:
        monkeypatch.delattr(name)
        monkeypatch.delitem(sys.modules, name)
    for name in ("datasets", "pyarrow", "pandas"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"Reading a data set needs datasets\. Install the 'train' extra"):
        importlib.import_module("mm_models.data.load").load_conversations("train.jsonl")


def test_fingerprints_stay_as_saved_runs_hold_them(folder):
    """The value is that of release 0.1.0 for these rows. The pictures are inline, as a path would count too."""
    inline = "data:;base64," + base64.b64encode(b"P5 40 20 255 " + bytes(range(200)) * 4).decode()
    rows = [chat("Hi", str(number)) for number in range(1001)] + [
        qa(image=inline),
        pointing([30, 5]) | {"image": inline},
    ]
    loaded = read_data(write_rows(folder / "rows.jsonl", rows), point_unit="pixels")
    assert loaded.content_fingerprint == "f322453c5769ff5ce96cd5b80a8fff3e"
    assert loaded.fingerprint == Path(loaded.rows.cache_files[0]["filename"]).stem == "7f1231ccfced1d88766ee966f949fc7b"


def test_a_colour_profile_does_not_change_the_fingerprint(folder):
    """Release 0.1.0 did not apply profiles."""
    file = write_rows(folder / "rows.csv", [qa()])
    before = read_data(file).fingerprint
    save_picture(folder / "pear.jpg", PEAR, icc_profile=DISPLAY_P3)
    assert read_data(file).fingerprint == before


def test_the_content_fingerprint_follows_the_pixels_and_not_the_folder(folder, tmp_path):
    before = read_data(write_rows(folder / "rows.csv", [qa()]))
    moved = shutil.move(folder, tmp_path / "moved")
    assert read_data(moved / "rows.csv").content_fingerprint == before.content_fingerprint
    Image.new("RGB", PEAR).save(moved / "pear.jpg")
    assert read_data(moved / "rows.csv").content_fingerprint != before.content_fingerprint
