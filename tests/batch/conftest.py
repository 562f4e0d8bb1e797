import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import constants

from mm_models import Chat, run_batch
from mm_models.batch.workers import AnswerJob
from mm_models.cli.main import main
from tests.batch.helpers import PICTURES, Echo


class Result(NamedTuple):
    code: int | str  # 0, or the error's line
    out: str
    err: str


@pytest.fixture
def photos(monkeypatch, tmp_path):
    """Works in a folder that holds `photos/`."""
    monkeypatch.chdir(tmp_path)
    for name, picture in PICTURES.items():
        Path("photos", name).parent.mkdir(exist_ok=True)
        picture.save(Path("photos", name))


@pytest.fixture
def command(photos, monkeypatch, capsys):
    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mm-models", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Result(exit_info.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def batch(photos, tiny):
    """Answers shortly and greedily, unless the keywords say otherwise."""

    def batch(data, output, **keywords):
        return run_batch(data, output, **({"model": tiny("mllama"), "max_new_tokens": 5, "temperature": 0} | keywords))

    return batch


@pytest.fixture
def echo(monkeypatch):
    """Stands in for the engine."""
    stand_in = Echo()
    monkeypatch.setattr(AnswerJob, "start", lambda job: stand_in)
    return stand_in


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoint):
    """hub(name, commit) makes that tiny checkpoint the latest of the cached repository `tiny/name`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def publish(name, commit):
        repository = tmp_path / "hub" / f"models--tiny--{name}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return shutil.copytree(checkpoint(name), repository / "snapshots" / commit)

    return publish


@pytest.fixture
def alone(tiny):
    """What `batch` should answer."""

    def alone(pictures, question="Describe this image.", model="mllama", system=None):
        return Chat(*tiny(model), system).ask(question, pictures, max_new_tokens=5, do_sample=False)

    return alone
