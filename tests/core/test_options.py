"""An option is honoured or refused."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoProcessor, DynamicCache

from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, ONE_PICTURE, TEXT_ONLY, WIDE, user

each_family = pytest.mark.parametrize("name", FAMILIES)


def changed_copy(source, folder, file, **keys):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@each_family
def test_a_checkpoints_own_stop_token_ends_the_answer_and_so_does_the_familys(checkpoint, tiny, tmp_path, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 6}
    first = int(model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1]])
    own = changed_copy(checkpoint(name), tmp_path, "generation_config.json", eos_token_id=first)
    assert own.generate(**inputs, **options).shape[1] == inputs["input_ids"].shape[1] + 1
    if name != "mllama":  # whose stop tokens are only those of the file
        assert own.generation_config.eos_token_id == [model.config.eos_token_id, first]


@each_family
def test_a_checkpoints_own_sampling_settings_are_kept(checkpoint, tmp_path, name):
    own = {"do_sample": True, "temperature": 0.4, "top_k": 5, "repetition_penalty": 1.1}
    found = changed_copy(checkpoint(name), tmp_path, "generation_config.json", **own).generation_config
    assert {key: getattr(found, key) for key in own} == own


@each_family
@torch.no_grad()
def test_the_configs_output_flags_are_honoured(load, name):
    model, processor = load(name, output_hidden_states=True, output_attentions=True, attn_implementation="eager")
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    output = model(**inputs)
    assert len(output.hidden_states) == len(output.attentions) + 1 == len(model.model.language_model.layers) + 1
    assert model(**inputs, output_hidden_states=False).hidden_states is None
    model.config.return_dict = False
    assert_close(model(**inputs)[0], output.logits)
    assert isinstance(model(**inputs), tuple)


@each_family
@pytest.mark.parametrize("backend", ["flash_attention_2", "flex_attention"])
def test_other_names_for_exact_attention_load_on_sdpa(load, name, backend):
    assert load(name, attn_implementation=backend)[0].model.backend == "sdpa"


@each_family
def test_prompt_lookup_gives_the_greedy_answer(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template([user("a:\n\n", WIDE, "a:\n\n")], **ENCODE)
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 12}
    assert torch.equal(
        model.generate(**inputs, **options, prompt_lookup_num_tokens=8), model.generate(**inputs, **options)
    )


@each_family
def test_no_cache_of_ours_slides(tiny, name):
    assert not any(DynamicCache(config=tiny(name)[0].config).is_sliding)


@each_family
def test_transformers_continuous_batching_is_refused_with_the_remedy(tiny, name):
    with pytest.raises(ValueError, match="Engine"):
        tiny(name)[0].generate_batch([[1, 2, 3]])


@each_family
def test_generation_mode_is_honoured_or_refused(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(TEXT_ONLY, **ENCODE)
    assert torch.equal(model.generate(**inputs, **GREEDY, generation_mode="text"), model.generate(**inputs, **GREEDY))
    if name != "janus_pro_hf":
        with pytest.raises(ValueError, match=r"cannot draw|generate_images"):
            model.generate(**inputs, generation_mode="image")
        return
    inputs = processor.apply_chat_template(TEXT_ONLY, generation_mode="image", **ENCODE)
    codes = model.generate(**inputs, generation_mode="image", do_sample=False, guidance_scale=3.0)
    drawn = model.generate_images(**inputs, do_sample=False, guidance_scale=3.0)
    assert torch.equal(codes, drawn.tokens.flatten(1))
    pixels = model.decode_image_tokens(codes)
    assert pixels.shape == (1, *drawn.images[0].size, 3)
    assert processor.postprocess(list(pixels), return_tensors="PIL.Image.Image")["pixel_values"] == drawn.images


def test_an_idefics3_with_another_decoder_is_refused_with_the_remedy(checkpoint, tmp_path):
    text = json.loads((checkpoint("smolvlm") / "config.json").read_text())["text_config"] | {"model_type": "qwen2"}
    with pytest.raises(ValueError, match="unregister"):
        changed_copy(checkpoint("smolvlm"), tmp_path, "config.json", text_config=text)


@pytest.mark.parametrize("name", ["janus_pro_hf", "chameleon_anole", "bagel"])
def test_a_million_pictures_are_refused(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(TEXT_ONLY, generation_mode="image", **ENCODE)
    with pytest.raises(ValueError, match="at most"):
        model.generate_images(**inputs, num_images_per_prompt=10**6)


@each_family
def test_attention_maps_get_gradients(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    output = model(**inputs, output_attentions=True)
    assert_close(output.logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert all(gradient.any() for gradient in torch.autograd.grad(output.logits[0, -1, 0], output.attentions))


@each_family
def test_a_backend_for_each_section_is_honoured_or_refused(load, name):
    model, _ = load(name, attn_implementation={"text_config": "eager"})
    assert model.model.backend == "eager"
    model.set_attn_implementation({"text_config": "flash_attention_2", "vision_config": "sdpa"})
    assert model.model.backend == "sdpa"
    mixed = {"text_config": "sdpa", "vision_config": "eager"}
    for choose in (model.set_attn_implementation, lambda backends: load(name, attn_implementation=backends)):
        with pytest.raises(ValueError, match="whole model"):
            choose(mixed)


def test_a_model_that_was_built_without_memory_gets_its_fixed_tables(tiny):
    family, config = type(tiny("bagel")[0]), tiny("bagel")[0].config
    empty = family.skeleton(config).to_empty(device="cpu")
    for table in empty.buffers():
        table.fill_(7)
    empty.init_weights()
    for table in ("model.connector.positions.table", "model.generation.positions.table"):
        assert torch.equal(empty.get_buffer(table), family(config).get_buffer(table))


def test_a_checkpoint_saved_without_its_cache_reads_a_picture_once(checkpoint, tmp_path):
    shutil.copytree(checkpoint("smolvlm"), tmp_path, dirs_exist_ok=True)
    for file in (tmp_path / "config.json", tmp_path / "generation_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"use_cache": False}))
    model, calls = AutoModelForCausalLM.from_pretrained(tmp_path), []
    model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    model.generate(**AutoProcessor.from_pretrained(tmp_path).apply_chat_template(ONE_PICTURE, **ENCODE), **GREEDY)
    assert len(calls) == 1
