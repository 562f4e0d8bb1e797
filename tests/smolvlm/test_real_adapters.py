"""LoRA between the trained SmolVLM and transformers' own Idefics3, in both directions."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from skimage import data
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoProcessor, Idefics3ForConditionalGeneration, Idefics3Processor
from typer.testing import CliRunner

import mm_models
from mm_models.cli.main import app
from mm_models.hub.defaults import DEFAULT_MODEL
from tests.conversations import ENCODE, user

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

CAT = Image.fromarray(data.chelsea())
MESSAGES = [user(CAT, "Describe this picture.")]
TOLERANCE = 1e-3


def trained(model, config):
    torch.manual_seed(0)
    adapted = get_peft_model(model, config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return adapted


def stock():
    return Idefics3ForConditionalGeneration.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


@torch.no_grad()
def their_logits(model):
    processor = Idefics3Processor.from_pretrained(DEFAULT_MODEL, backend="pil")
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)
    return model(**processor(text=text, images=[CAT], size={"longest_edge": 512}, return_tensors="pt")).logits


@torch.no_grad()
def our_logits(model):
    processor = AutoProcessor.from_pretrained(DEFAULT_MODEL, longest_edge=512)
    return model(**processor.apply_chat_template(MESSAGES, **ENCODE)).logits


def compare(found, expected, adapted, logits):
    print(f"Largest difference: {(found - expected).abs().max():.1e}")
    assert_close(found, expected, atol=TOLERANCE, rtol=0)
    with adapted.disable_adapter():
        assert (logits(adapted) - expected).abs().max() > 1000 * TOLERANCE


@pytest.mark.exhaustive
def test_an_adapter_of_stock_peft_gives_stocks_logits(tmp_path):
    theirs = trained(stock(), LoraConfig(target_modules="all-linear"))
    theirs.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    compare(our_logits(ours), their_logits(theirs), theirs, their_logits)


@pytest.mark.exhaustive
def test_stock_peft_gives_our_adapters_logits(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    ours = trained(model, mm_models.lora_config(model, ["language", "vision", "connector"], r=8, lora_alpha=8))
    ours.save_pretrained(tmp_path / "ours")
    arguments = ["export", str(tmp_path / "ours"), str(tmp_path / "theirs"), "--format", "peft"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    theirs = PeftModel.from_pretrained(stock(), tmp_path / "theirs", strict_adapter_check="error")
    compare(their_logits(theirs), our_logits(ours), ours, our_logits)
