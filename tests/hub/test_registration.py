import importlib
import subprocess
import sys

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.pipelines import PIPELINE_REGISTRY

import mm_models
from mm_models.integrations.patching import Patches
from tests.checkpoints import FAMILIES
from tests.sweeps import sweep

ORDERS = ["mm_models.core.config", "mm_models.hub.registration", "transformers.pipelines, mm_models"]
ORDERS += [f"mm_models, {other}" for other in ("transformers", "trl.trainer.sft_trainer", "torchao", "deepspeed")]


@pytest.mark.usefixtures("stock_pil_backend")
def test_unregister_gives_everything_back(checkpoint, tiny):
    folder = checkpoint("smolvlm")
    try:
        mm_models.unregister()
        mm_models.unregister()
        assert (
            type(AutoModelForImageTextToText.from_pretrained(folder)) is transformers.Idefics3ForConditionalGeneration
        )
        assert type(AutoProcessor.from_pretrained(folder, backend="pil")) is transformers.Idefics3Processor
        assert "text-to-image" not in PIPELINE_REGISTRY.supported_tasks
        with pytest.raises(ValueError, match="molmo"):
            AutoConfig.from_pretrained(checkpoint("molmo_o"), trust_remote_code=False)
    finally:
        mm_models.register()
    assert type(AutoProcessor.from_pretrained(folder)) is mm_models.MMSmolVLMProcessor


@pytest.mark.parametrize(
    ("name", "stock"),
    [("smolvlm", "Idefics3"), ("mllama", "Mllama"), ("chameleon", "Chameleon"), ("janus_pro_hf", "Janus")],
)
def test_the_concrete_classes_of_transformers_keep_working(checkpoint, tiny, name, stock):
    ours, _ = tiny(name)
    stock_class = getattr(transformers, f"{stock}ForConditionalGeneration")
    model, report = stock_class.from_pretrained(checkpoint(name), dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert torch.equal(model.lm_head.weight, ours.lm_head.weight)


@pytest.mark.parametrize("name", FAMILIES)
def test_auto_tokenizer_agrees_with_the_processor(checkpoint, tiny, name):
    text = "Two  cafés,\n猫 123"
    found = AutoTokenizer.from_pretrained(checkpoint(name)).encode(text, add_special_tokens=False)
    assert found == tiny(name)[1].tokenizer.encode(text, add_special_tokens=False)


def test_no_public_class_has_a_name_that_transformers_has():
    assert [name for name in mm_models.__all__ if name.startswith("MM") and hasattr(transformers, name)] == []


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_import_and_the_help_do_without_torch():
    program = """
import sys
import mm_models
from mm_models.cli.main import app
app(["--help"], standalone_mode=False)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    assert "finetune" in run(program)


@pytest.mark.exhaustive
def test_peft_may_be_the_first_to_import_transformers(checkpoint, tmp_path):
    stock = transformers.Idefics3ForConditionalGeneration.from_pretrained(checkpoint("smolvlm"))
    get_peft_model(stock, LoraConfig(target_modules=["out_proj"], init_lora_weights=False)).save_pretrained(tmp_path)
    program = f"""
import mm_models
from peft import PeftModel
from transformers import AutoModelForImageTextToText
model = AutoModelForImageTextToText.from_pretrained({str(checkpoint("smolvlm"))!r})
PeftModel.from_pretrained(model, {str(tmp_path)!r})
assert model.model.vision_model.layers[0].self_attn.o_proj.lora_B["default"].weight.any()
"""
    run(program)


@pytest.mark.slow
@pytest.mark.parametrize("imports", sweep(ORDERS, "mm_models.core.config"))
def test_the_auto_classes_and_pipelines_are_ours_in_any_order_of_imports(checkpoint, imports):
    program = f"""
import {imports}
from transformers import pipeline
describe = pipeline("image-to-text", model={str(checkpoint("smolvlm"))!r})
print(*(type(part).__name__ for part in (describe, describe.model, describe.processor)))
"""
    assert run(program).endswith("ImageToText MMSmolVLMForCausalLM MMSmolVLMProcessor\n")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a module that is not imported yet."""
    (tmp_path / "other_library.py").write_text("renamed = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield "other_library"
    sys.modules.pop("other_library")


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_patch_whose_target_was_renamed_does_not_break_the_import(library, caplog, is_imported):
    if is_imported:
        importlib.import_module(library)
    with Patches() as patches:
        patches.after_import(library, lambda module: module.target)
        patches.after_import(library, lambda module: patches.set_attribute(module, "renamed", 2))
        assert importlib.import_module(library).renamed == 2
    assert sys.modules[library].renamed == 1
    assert "does not know this release of other_library" in caplog.text
