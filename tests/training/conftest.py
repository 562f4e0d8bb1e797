import json

import datasets
import pytest

from tests.training.helpers import command, stopped_after


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A new working folder, with a cache of its own."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(checkpoint, workspace):
    """Runs the command with these lines of YAML, and returns its summary."""

    def run(data, *options, yaml="max_steps: 2", model="smolvlm", output="out"):
        (workspace / "a.yaml").write_text(f"{{{yaml}}}")
        source = model if (workspace / model).exists() else checkpoint(model)
        command("finetune", data, "--output", output, "--model", source, "--arguments", "a.yaml", *options)
        return json.loads((workspace / output / "finetune.json").read_text())

    return run


@pytest.fixture
def interrupted(run):
    """The same, but the run is stopped when it has taken `after` steps."""

    def interrupted(*arguments, after, **keywords):
        with stopped_after(after):
            run(*arguments, **keywords)

    return interrupted
