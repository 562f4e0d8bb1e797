from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mm_models.generation.png_record import read_record
from tests.batch.helpers import column, table
from tests.checkpoints import DRAWING, EDITING
from tests.data.helpers import write_rows

QUICK = {"bagel": ["--size", 32, "--steps", 2]}


@pytest.fixture
def draw(command, checkpoint):
    def draw(source, *arguments, model="janus_pro_hf"):
        quick = QUICK.get(model, [])
        return command("batch", source, "--output", "drawn", "--model", checkpoint(model), *quick, *arguments)

    return draw


def assert_draw_repeats(command, file):
    assert command("draw", "--like", file, "--output", "again.png", "--overwrite").code == 0
    difference = np.asarray(Image.open(file), int) - np.asarray(Image.open("again.png"), int)
    assert np.abs(difference).max() <= 1  # a batch adds in another order


@pytest.mark.parametrize("name", DRAWING)
def test_a_file_of_prompts_draws_what_draw_does(draw, command, name):
    Path("prompts.txt").write_text("a pear\n\n" + "long " * 50_000 + "\na ripe fig\na pear\n")
    assert "3 new, 1 failed" in draw("prompts.txt", "--seed", 5, "--batch-size", 2, model=name).out
    assert column("drawn/drawings.jsonl", "drawing") == ["000001.png", None, "000003.png", "000004.png"]
    records = [read_record(file) for file in sorted(Path("drawn").glob("*.png"))]
    assert [(record.prompt, record.seed) for record in records] == [("a pear", 5), ("a ripe fig", 7), ("a pear", 8)]
    for file in ("drawn/000001.png", "drawn/000004.png"):
        assert_draw_repeats(command, file)


@pytest.mark.parametrize("name", EDITING)
def test_a_folder_is_edited(draw, command, name):
    assert "3 new" in draw("photos", "--prompt", "Make it red", model=name).out
    assert table("drawn/drawings.jsonl")[0] == {"image": "a.png", "drawing": "000001.png", "error": None}
    assert_draw_repeats(command, "drawn/000002.png")


def test_a_second_run_draws_what_is_missing_and_replaces_nothing(draw):
    write_rows(Path("rows.csv"), [{"id": "x", "text": text} for text in ("a pear", "a fig", "a plum")])
    draw("rows.csv")
    files = {file: file.read_bytes() for file in Path("drawn").glob("*.png")}
    Path("drawn/000002.png").unlink()
    write_rows(Path("rows.csv"), [{"id": "x", "text": text} for text in ("a pear", "a fig", "a lime")])
    result = draw("rows.csv")
    assert "1 new, 1 kept from before, 1 failed" in result.out and "changed since 000003.png" in result.err
    assert {file: file.read_bytes() for file in Path("drawn").glob("*.png")} == files
    assert "had --guidance None" in draw("rows.csv", "--guidance", 2).code
    assert "3 new" in draw("rows.csv", "--overwrite").out and read_record(Path("drawn/000003.png")).prompt == "a lime"


def test_mistakes(draw, monkeypatch):
    monkeypatch.delattr("mm_models.hub.loading.Checkpoint.inference_model")
    Path("prompts.txt").write_text("a pear")
    assert "cannot draw. Janus-Pro" in draw("prompts.txt", model="smolvlm").code
    assert "no num inference steps" in draw("prompts.txt", "--steps", 3).code
    assert "No row can be drawn into the folder drawn" in draw("photos").code
    assert not Path("drawn").exists()
    Path("photos").rename("drawn")
    assert "drawn exists" in draw("prompts.txt").code
