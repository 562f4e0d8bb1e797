import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.pipelines import PIPELINE_REGISTRY

import mm_models
from tests.checkpoints import FAMILIES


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
