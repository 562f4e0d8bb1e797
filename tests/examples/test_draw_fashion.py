"""The drawing example, at toy size and on made-up images in Fashion-MNIST's files."""

import gzip
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mm_models
from mm_models.generation.judge import QUESTION

EXAMPLE = Path(__file__).parents[2] / "examples" / "draw_fashion"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """script, arguments -> what it printed."""
    labels = np.arange(40, dtype=np.uint8) % 10
    images = np.random.default_rng(0).integers(256, size=(len(labels), 28, 28), dtype=np.uint8)
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)

    def run(script, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--idx", "."])
        runpy.run_path(str(EXAMPLE / script), run_name="__main__")
        return capsys.readouterr().out

    yield run
    for script in EXAMPLE.glob("*.py"):
        sys.modules.pop(script.stem, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rows", "scores"), [("janus-pro", 1, 4), pytest.param("bagel", 3, 5, marks=pytest.mark.exhaustive)]
)
def test_a_model_is_trained_scored_and_shown(run, family, rows, scores):
    run("train.py", family, "model", "--images", "8", "--autoencoder-steps", "2", "--steps", "6")

    printed = run("score.py", "model", "--per-class", "2")
    assert len(re.findall(r"[\d.]+% of the right class", printed)) == scores
    assert "naming:" in printed and ("editing:" in printed) == (family == "bagel")
    assert not re.search(r"\b(nan|inf)\b", printed)

    run("sheet.py", "model", "--rows", "1", "--output", "sheet.png")
    last_column = np.asarray(Image.open("sheet.png"))[:, -10]
    assert (last_column < 255).sum() == pytest.approx(rows * 84, abs=12)

    run("pairs.py", family, "pairs", "--pairs", "12")
    mm_models.finetune("pairs/pairs.jsonl", "light", model="model", task="draw", held_out=0, arguments={"max_steps": 1})
    printed = run("compare.py", "model", "light", "--per-class", "2", "--output", "compared.png")
    assert re.findall(r"(.+): [\d.]+% of the wrong class", printed) == ["model", "best of 4", "light"]
    assert not re.search(r"\b(nan|inf)\b", printed)


def test_the_lighter_of_a_pair_is_chosen(run):
    run("pairs.py", "bagel", "pairs", "--pairs", "12")
    rows = [json.loads(line) for line in Path("pairs/pairs.jsonl").read_text().splitlines()]
    assert len(rows) == 12 and len({row["prompt"] for row in rows}) == 10
    for row in rows:
        chosen, rejected = (np.mean(Image.open(Path("pairs", row[side]))) for side in ("chosen", "rejected"))
        assert chosen > rejected


def test_the_models_learn_the_question_that_the_judge_asks():
    assert runpy.run_path(str(EXAMPLE / "fashion.py"))["JUDGE_QUESTION"] == QUESTION
