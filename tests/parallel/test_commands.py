"""`--tensor-parallel` on two ranks gives what one process gives, and only rank 0 speaks."""

import contextlib
import io

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.conversations import WIDE
from tests.processes import command
from tests.training.helpers import write_data

pytestmark = pytest.mark.slow


def printed_by(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(*words)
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


@pytest.fixture
def printed(ranks, checkpoint, tmp_path):
    """A command's name -> what one process printed, and what each rank did. Their files are in `one` and `two`."""

    def printed(name):
        for folder in ("one", "two"):
            (tmp_path / folder).mkdir()
        alone = printed_by(*commands(checkpoint, tmp_path / "one")[name])
        return alone, ranks.run(printed_by, *commands(checkpoint, tmp_path / "two")[name], "--tensor-parallel", 2)

    return printed


def test_ask(printed):
    alone, shared = printed("ask")
    assert alone.strip()
    assert shared == [alone, ""]


def test_draw(printed, tmp_path):
    assert printed("draw")[1] == [f"{tmp_path / 'two/pear.png'} (seed 0)\n", ""]
    assert Image.open(tmp_path / "two/pear.png").tobytes() == Image.open(tmp_path / "one/pear.png").tobytes()


def test_finetune(printed, tmp_path):
    assert printed("finetune")[1][1] == ""
    adapters = [load_file(tmp_path / folder / "run/adapter_model.safetensors") for folder in ("two", "one")]
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)
