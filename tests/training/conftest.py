import json

import datasets
import pytest
from transformers import Trainer

from tests.training.helpers import command


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    """Runs `finetune` in a new working folder with these lines of YAML, and returns its summary."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)

    def run(data, *options, yaml="max_steps: 2", model="smolvlm", output="out"):
        (tmp_path / "a.yaml").write_text(f"{{{yaml}}}")
        source = model if (tmp_path / model).exists() else checkpoint(model)
        command("finetune", data, "--output", output, "--model", source, "--arguments", "a.yaml", *options)
        return json.loads((tmp_path / output / "finetune.json").read_text())

    return run


@pytest.fixture
def interrupted(run):
    """The same, but the run is stopped when it has taken `after` steps."""

    def interrupted(*arguments, after, **keywords):
        def training_step(trainer, *given):
            if trainer.state.global_step == after:
                raise InterruptedError
            return stock(trainer, *given)

        stock = Trainer.training_step
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(Trainer, "training_step", training_step)
            run(*arguments, **keywords)

    return interrupted
