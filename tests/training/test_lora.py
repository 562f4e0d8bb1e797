"""LoRA from training to every way of using its result."""

import copy
from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, pipeline

from mm_models import ConversationCollator, cache_features, lora_config
from mm_models.hub.loading import Checkpoint
from mm_models.training.lora import part_of, present_parts
from tests import processes
from tests.checkpoints import DRAWING, FAMILIES
from tests.conversations import ENCODE
from tests.sweeps import sweep
from tests.training.helpers import (
    ANSWERS,
    BLUE,
    DRAWING_ROWS,
    PROMPTS,
    RED,
    TEXT_ROWS,
    changed,
    cheap,
    make_trainer,
    weights,
    with_lora,
)

GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 14}


@torch.no_grad()
def save_logits(folders):
    for folder in folders:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        save_file({"logits": model(**load_file(folder / "inputs")).logits}, folder / "logits")


@torch.no_grad()
def logits(model, processor):
    return model.eval()(**processor.apply_chat_template(PROMPTS, **ENCODE)).logits


@pytest.fixture(scope="module")
def overfitted(load, tmp_path_factory):
    """name -> the trained model, its processor, its weights before training, and the adapter's folder."""

    @cache
    def overfitted(name):
        model, processor = load(name)
        model, processor, folder = with_lora(model), cheap(processor), tmp_path_factory.mktemp("adapter")
        before = weights(model)
        cache_features(model, tmp_path_factory.mktemp("features"))
        make_trainer(model, processor, TEXT_ROWS, folder, max_steps=40, learning_rate=1e-2).train()
        cache_features(model, None)
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        return model.eval(), processor, before, folder

    return overfitted


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm", "molmo_o"))
class TestOverfitted:
    def test_generate_returns_the_answers(self, name, overfitted):
        model, processor, *_ = overfitted(name)
        inputs = processor.apply_chat_template(PROMPTS, **ENCODE)
        written = model.generate(**inputs, **GREEDY)[:, inputs["input_ids"].shape[1] :]
        assert [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)] == ANSWERS

    def test_the_adapter_changes_and_nothing_else(self, name, overfitted):
        model, _, before, _ = overfitted(name)
        adapter = {key for key, weight in model.named_parameters() if weight.requires_grad}
        plain = model.get_base_model()
        used_by_text = {key for key in adapter if part_of(plain, key.removeprefix("base_model.model.")) == "language"}
        assert used_by_text and all("lora_" in key for key in adapter)
        assert used_by_text <= changed(model, before) <= adapter

    def test_every_loader_and_the_merged_model_give_the_same_logits(self, name, overfitted, load, tmp_path):
        model, processor, _, folder = overfitted(name)
        expected = logits(model, processor)
        torch.testing.assert_close(logits(Checkpoint.find(folder).model("cpu", "float32"), processor), expected)
        reloaded = PeftModel.from_pretrained(load(name)[0], folder)
        torch.testing.assert_close(logits(reloaded, processor), expected)
        reloaded.merge_and_unload().save_pretrained(tmp_path)
        merged = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        # Merging reorders float32 sums.
        torch.testing.assert_close(logits(merged, processor), expected, atol=1e-3, rtol=1e-4)

    def test_a_pipeline_answers_with_the_adapter(self, name, overfitted):
        ask = pipeline("image-to-text", model=str(overfitted(name)[3]), dtype=torch.float32)
        answers = [ask(picture, prompt="What is this?", **GREEDY)[0]["generated_text"] for picture in (RED, BLUE)]
        assert answers == ANSWERS[:2]

    def test_adapters_can_be_switched_and_switched_off(self, name, overfitted, load, tmp_path):
        trained, processor, _, folder = overfitted(name)
        other = with_lora(load(name)[0], "language", r=2, init_lora_weights=False)
        other.save_pretrained(tmp_path)
        model, _ = load(name)
        plain = logits(model, processor)
        model.load_adapter(str(folder), "trained")
        model.load_adapter(str(tmp_path), "other")
        for adapter, reference in (("trained", trained), ("other", other)):
            model.set_adapter(adapter)
            torch.testing.assert_close(logits(model, processor), logits(reference, processor))
            assert not torch.allclose(logits(model, processor), plain, atol=1e-2)
        model.disable_adapters()
        torch.testing.assert_close(logits(model, processor), plain)


@pytest.mark.slow
@pytest.mark.parametrize("names", [["smolvlm", "molmo_o"], pytest.param(FAMILIES, marks=pytest.mark.exhaustive)])
def test_a_new_process_gets_the_same_logits_from_each_adapter(names, overfitted):
    runs = list(map(overfitted, names))
    for _, processor, _, folder in runs:
        save_file(dict(processor.apply_chat_template(PROMPTS, **ENCODE)), folder / "inputs")
    assert processes.run(save_logits, [run[3] for run in runs]).result is None
    for model, processor, _, folder in runs:
        torch.testing.assert_close(load_file(folder / "logits")["logits"], logits(model, processor))


def drawing_inputs(processor):
    return processor.apply_chat_template([r["messages"][:1] for r in DRAWING_ROWS], generation_mode="image", **ENCODE)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep([name for name in DRAWING if name != "bagel"], "janus_pro_hf"))
def test_each_caption_draws_its_own_codes(name, load, tmp_path):
    model, processor = load(name)
    targets = torch.stack(model.encode_images(**processor.prepare_images([RED, BLUE])))
    assert not torch.equal(*targets)
    model = with_lora(model)
    cache_features(model, tmp_path / "features")
    make_trainer(model, processor, DRAWING_ROWS, tmp_path, max_steps=45, learning_rate=1e-2).train()
    drawn = model.eval().generate_images(**drawing_inputs(processor), guidance_scale=1.0, do_sample=False)
    assert torch.equal(drawn.tokens, targets)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model was trained at")
def test_bagels_sample_moves_toward_its_target(load, tmp_path):
    model, processor = load("bagel")
    model, processor = with_lora(model), cheap(processor)
    inputs = processor.prepare_images(RED)
    target, (height, width) = model.encode_images(**inputs)[0].flatten(0, 1), inputs["pixel_values"].shape[-2:]

    def distance():
        options = {"guidance_scale": 1.0, "num_inference_steps": 8, "num_images_per_prompt": 8}
        prompt = processor.apply_chat_template(DRAWING_ROWS[0]["messages"][:1], generation_mode="image", **ENCODE)
        generator = torch.Generator().manual_seed(0)
        drawn = model.eval().generate_images(**prompt, height=height, width=width, generator=generator, **options)
        return (drawn.latents - target).square().mean()

    before = distance()
    cache_features(model, tmp_path / "features")

    def collate(rows):
        """A random VAE's posterior is far wider than a trained one's, so the target here is its mean."""
        return ConversationCollator(processor)(rows) | {"sample_posterior": False}

    make_trainer(model, processor, DRAWING_ROWS[:1] * 8, tmp_path, collate, max_steps=40, learning_rate=1e-2).train()
    assert distance() < before / 2


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_changes_the_work_that_its_part_does_and_no_other(name, tiny):
    plain, processor = tiny(name)
    rows = {"text": TEXT_ROWS[2], "looking": TEXT_ROWS[0]} | ({"drawing": DRAWING_ROWS[0]} if name in DRAWING else {})
    batches = {work: ConversationCollator(cheap(processor))([row]) for work, row in rows.items()}

    @torch.no_grad()
    def losses(model):
        torch.manual_seed(0)
        return {work: model(**batch).loss for work, batch in batches.items()}

    # Chameleon has one set of weights: it looks through its autoencoder, and its head both writes and draws.
    one_head = name == "chameleon_anole"
    reach = {"language": set(rows), "drawing": set(rows) if one_head else {"drawing"}}
    reach |= {} if one_head else {"vision": {"looking"}, "connector": {"looking"}}
    parts = [part for part in reach if part != "drawing" or name in DRAWING]
    assert sorted(present_parts(plain)) == sorted(parts)
    targets = []
    for part in parts:
        model = with_lora(copy.deepcopy(plain), part, init_lora_weights=False).eval()
        with model.disable_adapter():  # on some CPUs, a copy of the weights rounds the last bit differently
            before = losses(model)
        assert {work for work, loss in losses(model).items() if loss != before[work]} == reach[part], part
        targets += model.targeted_module_names
    assert len(targets) == len(set(targets)) and not any("autoencoder" in target for target in targets)


def test_parts_that_a_model_lacks_are_refused(tiny):
    with pytest.raises(ValueError, match="cannot draw"):
        lora_config(tiny("smolvlm")[0], "drawing")
    with pytest.raises(ValueError, match="no vision part"):
        lora_config(tiny("chameleon_anole")[0], "vision")
    with pytest.raises(ValueError, match="langauge"):
        lora_config(tiny("smolvlm")[0], ["langauge"])
