import shutil

import pytest
import torch
from peft import IA3Config, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, BitsAndBytesConfig

import mm_models
from mm_models.checkpoints.source import Source
from mm_models.parallel.mapped import mappable_dtype
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, TEXT_ONLY


@pytest.fixture
def weightless(checkpoint, tmp_path):
    """A checkpoint that would fail in another way if its weights were read."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(checkpoint("smolvlm"), tmp_path / "weightless", ignore=ignore)


@pytest.fixture
def two_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": 4}, "does not divide this model's 4 heads and 2 key-value heads. These sizes do: 1, 2"),
        ({"size": 0}, "at least 1"),
        ({"size": 2.0}, "whole number"),
        ({"device_map": "auto"}, "Leave `device_map` out"),
        ({"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}, "Quantised"),
    ],
)
def test_mistakes_show_before_weights_load(keywords, message, weightless, two_ranks):
    with pytest.raises(ValueError, match=message):
        mm_models.tensor_parallel(weightless, **keywords)


def test_a_size_needs_its_processes(weightless):
    with pytest.raises(ValueError, match="Start the program with torchrun --nproc-per-node 2"):
        mm_models.tensor_parallel(weightless, 2)


def test_a_loaded_model_takes_no_loading_keywords(tiny):
    with pytest.raises(ValueError, match="`dtype` is for loading by name"):
        mm_models.tensor_parallel(tiny("smolvlm")[0], dtype="bfloat16")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, "does not divide"),
        ({"tensor_parallel": 2, "zero": 3}, "does not work with ZeRO-3"),
        ({"zero": 4}, "must be 0, 2 or 3"),
    ],
)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_is_enough_to_refuse_training_settings(name, settings, message, checkpoint, two_ranks):
    with pytest.raises(ValueError, match=message):
        mm_models.deepspeed_config(AutoConfig.from_pretrained(checkpoint(name)), **settings)


@pytest.mark.parametrize("kind", ["dora", "ia3"])
def test_only_plain_lora_is_split(kind, load, two_ranks):
    model, _ = load("smolvlm")
    other = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    model = get_peft_model(model, mm_models.lora_config(model, use_dora=True) if kind == "dora" else other)
    with pytest.raises(ValueError, match="plain LoRA adapters only"):
        mm_models.deepspeed_config(model, tensor_parallel=2)


def test_one_process_has_no_hooks_and_answers_as_before(load, checkpoint):
    model, processor = load("smolvlm")
    inputs = processor.apply_chat_template(TEXT_ONLY, **ENCODE)
    assert not any(module._forward_pre_hooks for module in model.modules())
    unsplit = mm_models.tensor_parallel(checkpoint("smolvlm"), dtype=torch.float32)
    torch.testing.assert_close(unsplit(**inputs.copy().to(unsplit.device)).logits.cpu(), model(**inputs).logits)


@pytest.mark.parametrize(
    ("small", "wanted", "loaded"),
    [
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float32, torch.float32),
    ],
)
def test_weights_load_as_most_are_stored_unless_that_rounds_the_rest(small, wanted, loaded, tmp_path):
    tensors = {"first": torch.zeros(2, dtype=small), "large": torch.zeros(9, dtype=torch.bfloat16)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert mappable_dtype(Source.of(tmp_path), wanted) == loaded
