"""A release of TRL or peft that renames what we wrap still imports."""

import sys
from importlib import import_module

import pytest

from mm_models.integrations.patching import Patches
from mm_models.integrations.peft import pass_over_stored_layers, translate_adapters
from mm_models.integrations.trl import adapt_trl

TRAINER = """
class GRPOTrainer:
    def __init__(self, processing_class=None):
        self.processing_class = processing_class
"""


class Ours:
    pass


@pytest.fixture
def release(tmp_path, monkeypatch):
    """{module: source} -> these take the place of the installed package."""
    package = lambda name: name.partition(".")[0]  # noqa: E731
    installed = {name: module for name, module in sys.modules.items() if package(name) in ("trl", "peft")}

    def forget():
        for name in [name for name in sys.modules if package(name) in ("trl", "peft")]:
            del sys.modules[name]

    def release(sources):
        forget()
        for name, source in sources.items():
            file = tmp_path / f"{name.replace('.', '/')}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / package(name) / "__init__.py").touch()
            file.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield release
    forget()
    sys.modules.update(installed)


def test_trl_imports_and_serves_other_models_whatever_it_has_renamed(release):
    release({"trl.trainer.grpo_trainer": TRAINER, "trl.trainer.sft_trainer": "", "trl.trainer.rloo_trainer": ""})
    with Patches() as patches:
        adapt_trl(patches, Ours)
        trainers = [import_module(f"trl.trainer.{name}_trainer") for name in ("grpo", "sft", "rloo")]
        assert trainers[0].GRPOTrainer("theirs").processing_class == "theirs"
        with pytest.raises(AttributeError, match="_generate_and_score_completions"):
            trainers[0].GRPOTrainer(Ours())


def test_peft_imports_whatever_it_has_renamed(release, caplog):
    release({"peft.peft_model": "class PeftModel: ...", "peft.tuners.tuners_utils": "class BaseTuner: ..."})
    with Patches() as patches:
        patches.after_import("peft.peft_model", translate_adapters)
        patches.after_import("peft.tuners.tuners_utils", pass_over_stored_layers)
        assert import_module("peft.peft_model").PeftModel and import_module("peft.tuners.tuners_utils").BaseTuner
    assert "from_pretrained" in caplog.text and "inject_adapter" in caplog.text
