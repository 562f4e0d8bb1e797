"""What we save, read by transformers' own classes."""

import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import mm_models
from tests.conversations import TWO_PICTURES, WIDE
from tests.sweeps import sweep

# A prompt for the low-level call, which the stock processor and ours both take.
PROMPTS = {
    "mllama": "<|begin_of_text|><|image|>What is this?",
    "chameleon": "<image>What is this?",
    "janus_pro_hf": "<image_placeholder>\nWhat is this?",
    "smolvlm": "<|im_start|>User:<image>What is this?",
}


@pytest.fixture
def stock(stock_pil_backend):
    """folder -> transformers' own (model, processor), with every tensor found."""

    def stock(folder):
        mm_models.unregister()
        try:
            model, report = AutoModelForImageTextToText.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
            config, processor = AutoConfig.from_pretrained(folder), AutoProcessor.from_pretrained(folder, backend="pil")
        finally:
            mm_models.register()
        assert all(type(part).__module__.startswith("transformers.models.") for part in (model, config, processor))
        assert config.architectures == [type(model).__name__]
        assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
        return model, processor

    return stock


@pytest.mark.parametrize("name", ["chameleon", "janus_pro_hf", "smolvlm"])
@torch.no_grad()
def test_image_features_are_transformers_own(name, tiny, checkpoint, stock):
    model, processor = stock(checkpoint(name))
    pixels = processor(images=[WIDE], text=[PROMPTS[name]], return_tensors="pt")["pixel_values"]
    wanted, found = model.model.get_image_features(pixels), tiny(name)[0].get_image_features(pixels)
    if isinstance(wanted.pooler_output, list) == isinstance(found.pooler_output, list):
        torch.testing.assert_close(found.pooler_output, wanted.pooler_output, rtol=1e-4, atol=1e-4)
    else:  # older releases give SmolVLM's by the tile
        torch.testing.assert_close(found.pooler_output[0], wanted.pooler_output.flatten(0, 1), rtol=1e-4, atol=1e-4)
    if name != "chameleon":
        torch.testing.assert_close(found.last_hidden_state, wanted.last_hidden_state, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", PROMPTS)
@torch.no_grad()
def test_a_saved_checkpoint_is_to_transformers_what_the_published_one_is(name, load, checkpoint, stock, tmp_path):
    for part in load(name):
        part.save_pretrained(tmp_path)
    (model, processor), (published, published_processor) = stock(tmp_path), stock(checkpoint(name))
    given = {"images": [WIDE], "text": [PROMPTS[name]], "return_tensors": "pt"}
    inputs = processor(**given)
    torch.testing.assert_close(dict(inputs), dict(published_processor(**given)), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), published.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(**inputs).logits, published(**inputs).logits)
    if name == "janus_pro_hf":  # transformers' processor adds the system prompt that ours spells
        assert processor.chat_template == published_processor.chat_template
    else:
        writer = processor.tokenizer if name == "chameleon" else processor  # that processor never keeps a template
        spelled = writer.apply_chat_template(TWO_PICTURES, add_generation_prompt=True, tokenize=False)
        assert spelled == load(name)[1].apply_chat_template(TWO_PICTURES, add_generation_prompt=True)


@pytest.mark.parametrize("how", sweep(["save_pretrained", "export"], "export"))
@pytest.mark.parametrize("name", PROMPTS)
@torch.no_grad()
def test_merged_lora_gives_the_same_logits_in_transformers(name, how, load, tiny, stock, tmp_path):
    model, processor = load(name)
    torch.manual_seed(0)
    parts = ["language"] if name == "chameleon" else ["language", "vision", "connector"]
    adapted = get_peft_model(model, mm_models.lora_config(model, parts, r=2, lora_alpha=1, init_lora_weights=False))
    if how == "export":
        mm_models.export(adapted, processor, tmp_path / "saved")
    else:
        for part in (adapted := adapted.merge_and_unload(), processor):
            part.save_pretrained(tmp_path / "saved")
    theirs, their_processor = stock(tmp_path / "saved")
    # transformers' Mllama sees pictures differently from Meta's, so only on text is it the same model.
    given = {"text": ["What is this?"]} if name == "mllama" else {"images": [WIDE], "text": [PROMPTS[name]]}
    their_inputs, inputs = (dict(each(**given, return_tensors="pt")) for each in (their_processor, processor))
    # transformers' processors word a prompt differently from the authors', so both models get theirs.
    inputs |= {key: their_inputs[key] for key in ("input_ids", "attention_mask")}
    expected, found = adapted(**inputs).logits, theirs(**their_inputs).logits
    allowed = found > torch.finfo(found.dtype).min  # their Chameleon bans image codes in `forward`
    torch.testing.assert_close(found[allowed], expected[allowed], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(expected, tiny(name)[0](**inputs).logits, atol=1e-2)
