import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from mm_models.cli.main import main
from tests.batch.helpers import PICTURES


class Result(NamedTuple):
    code: int | str  # 0, or the error's line
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs mm-models in a folder that holds `photos/`."""
    monkeypatch.chdir(tmp_path)
    for name, picture in PICTURES.items():
        Path("photos", name).parent.mkdir(exist_ok=True)
        picture.save(Path("photos", name))

    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mm-models", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Result(exit_info.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def batch(command, checkpoint):
    """Answers shortly and greedily, unless the arguments say otherwise."""

    def batch(source, output, *arguments, model="mllama"):
        short = ["--max-new-tokens", 5, "--temperature", 0, "--device", "cpu"]
        return command("batch", source, "--output", output, "--model", checkpoint(model), *short, *arguments)

    return batch


@pytest.fixture
def alone(tiny):
    """What `batch` should answer."""
    from mm_models import Chat

    def alone(pictures, question="Describe this image.", model="mllama", system=None):
        return Chat(*tiny(model), system).ask(question, pictures, max_new_tokens=5, do_sample=False)

    return alone
