"""`--tensor-parallel` on two ranks gives what one process gives, and only rank 0 speaks."""

import contextlib
import io
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from mm_models.cli.main import main
from tests.conversations import WIDE
from tests.parallel.ranks import Ranks
from tests.training.helpers import write_data

pytestmark = pytest.mark.slow


def printed_by(*words):
    arguments, sys.argv = sys.argv, ["mm-models", *map(str, words)]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as ended:
            main()
    finally:
        sys.argv = arguments
    assert ended.value.code == 0, ended.value.code
    return printed.getvalue()


def commands(checkpoint, folder):
    WIDE.save(folder / "photo.png")
    (folder / "arguments.yaml").write_text("optim: sgd\nmax_steps: 3\nlearning_rate: 0.1\nuse_cpu: true")
    model = ["--model", checkpoint("chameleon_anole"), "--dtype", "float32"]
    training = ["--output", folder / "run", "--arguments", folder / "arguments.yaml"]
    return {
        "ask": ["ask", "What?", folder / "photo.png", "--max-new-tokens", 6, "--temperature", 0, *model],
        "draw": ["draw", "a pear", "--output", folder / "pear.png", "--seed", 0, *model],
        "finetune": ["finetune", write_data(folder), *training, *model],
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, checkpoint):
    def cases(folder):
        listed = commands(checkpoint, folder).items()
        return {name: (printed_by, *words, "--tensor-parallel", 2) for name, words in listed}

    return Ranks(tmp_path_factory, "commands", cases)


def test_ask(ranks, checkpoint, tmp_path):
    assert ranks.results("ask") == [printed_by(*commands(checkpoint, tmp_path)["ask"]), ""]


def test_draw(ranks, checkpoint, tmp_path):
    printed_by(*commands(checkpoint, tmp_path)["draw"])
    assert ranks.results("draw") == [f"{ranks.folder / 'pear.png'} (seed 0)\n", ""]
    assert Image.open(ranks.folder / "pear.png").tobytes() == Image.open(tmp_path / "pear.png").tobytes()


def test_finetune(ranks, checkpoint, tmp_path):
    printed_by(*commands(checkpoint, tmp_path)["finetune"])
    assert ranks.results("finetune")[1] == ""
    adapters = [load_file(folder / "run" / "adapter_model.safetensors") for folder in (ranks.folder, tmp_path)]
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)
