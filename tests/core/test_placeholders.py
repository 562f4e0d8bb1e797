"""Placeholders and pictures must correspond, on every route into a model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import DynamicCache

from mm_models.core.placeholders import Claim, assign_placeholders, uncached_claims
from mm_models.integrations.transformers_generation import CACHE_NAME
from tests.checkpoints import ALL, FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, SMALL, TEXT_ONLY, WIDE, assistant, user

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SCORED = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def routes(model):
    def from_embeddings(input_ids, **rest):
        return model(inputs_embeds=model.get_input_embeddings()(input_ids), **rest)

    return [model, model.model, from_embeddings, lambda **inputs: model.generate(**inputs, **GREEDY)]


@pytest.mark.parametrize("name", [name for name in ALL if name != "janus_pro"])
def test_placeholders_without_pixels_are_refused(tiny, name):
    model, processor = tiny(name)
    ids = processor.apply_chat_template(ONE_PICTURE, **ENCODE)["input_ids"]
    unexpanded = torch.tensor([[200, model.config.image_token_id, 201]])
    for route in routes(model):
        for prompt in (ids, unexpanded):
            with pytest.raises(ValueError, match="no pixel_values"):
                route(input_ids=prompt)


@each_family
def test_a_second_pictures_placeholders_need_its_pixels(tiny, name):
    model, processor = tiny(name)
    one = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    two = processor.apply_chat_template([user(WIDE, WIDE, "And these?")], **ENCODE)
    for route in routes(model):
        with pytest.raises(ValueError, match="no pixel_values"):
            route(input_ids=two["input_ids"], pixel_values=one["pixel_values"], image_sizes=one["image_sizes"])


def two_turns(processor):
    """A prompt, and that prompt followed by another with a picture of its own."""
    first, second = (processor.apply_chat_template([user(image, "This?")], **ENCODE) for image in (WIDE, SMALL))
    both = processor.apply_chat_template([user(WIDE, "This?"), assistant("Yes."), user(SMALL, "This?")], **ENCODE)
    both["input_ids"] = torch.cat([first["input_ids"], second["input_ids"]], dim=1)
    both["attention_mask"] = torch.ones_like(both["input_ids"])
    return first, second, both


@each_family
def test_after_a_cache_a_new_picture_needs_its_pixels(tiny, name):
    model, processor = tiny(name)
    first, second, both = two_turns(processor)
    cache = model(**first)[CACHE_NAME]
    with pytest.raises(ValueError, match="no pixel_values"):
        model(second["input_ids"], past_key_values=cache)
    with pytest.raises(ValueError, match="no pixel_values"):
        model.generate(both["input_ids"], attention_mask=both["attention_mask"], **{CACHE_NAME: cache}, **GREEDY)


@each_family
def test_a_cache_continues_with_all_pictures_or_the_new_ones(tiny, name):
    model, processor = tiny(name)
    first, second, both = two_turns(processor)
    wanted = model.generate(**both, **SCORED).logits
    for pictures in (both, second):
        inputs = {**both, "pixel_values": pictures["pixel_values"], "image_sizes": pictures["image_sizes"]}
        assert_close(
            model.generate(**inputs, **{CACHE_NAME: model(**first)[CACHE_NAME]}, **SCORED).logits, wanted, **CLOSE
        )


@each_family
def test_a_cache_that_holds_the_only_picture_continues_with_the_full_inputs(tiny, name):
    model, processor = tiny(name)
    inputs, cache = processor.apply_chat_template(ONE_PICTURE, **ENCODE), DynamicCache()
    model(**{**inputs, "input_ids": inputs["input_ids"][:, :-2], "attention_mask": None}, past_key_values=cache)
    assert_close(*(model.generate(**inputs, **SCORED, **more).logits for more in ({CACHE_NAME: cache}, {})), **CLOSE)


@each_family
def test_embeddings_take_pictures_as_ids_do(tiny, name):
    model, processor = tiny(name)
    inputs = dict(processor.apply_chat_template(MIXED, **ENCODE))
    logits, answers = model(**inputs).logits, model.generate(**inputs, **GREEDY)[:, -6:]
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_close(model(**inputs).logits, logits)
    assert torch.equal(model.generate(**inputs, **GREEDY), answers)


@pytest.mark.parametrize("name", ["smolvlm", "janus_pro_hf", "bagel"])
@pytest.mark.parametrize("prompt", [TEXT_ONLY, ONE_PICTURE], ids=["text", "picture"])
def test_generated_placeholders_are_ordinary_tokens(tiny, name, prompt):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(prompt, **ENCODE)
    forced = {
        "logits_processor": [lambda _, scores: scores.index_fill(1, torch.tensor(model.config.image_token_id), 1e4)]
    }
    cached, uncached = (model.generate(**inputs, **SCORED, **forced, use_cache=use) for use in (True, False))
    assert (cached.sequences[0, -6:] == model.config.image_token_id).all()
    assert_close(cached.logits, uncached.logits, **CLOSE)


@each_family
def test_sampling_never_writes_a_placeholder(tiny, name):
    model, processor = tiny(name)
    flat = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 2.0, "max_new_tokens": 1}
    output = model.generate(
        **processor.apply_chat_template(TEXT_ONLY, **ENCODE), **flat, output_scores=True, return_dict_in_generate=True
    )
    chances = output.scores[0].softmax(-1)[0]
    assert all(chances[token] == 0 for token in model.config.placeholder_ids if token < len(chances))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_pictures_take_their_own_runs_and_a_cache_keeps_those_before_it(sizes, data):
    owners = [owner for index, size in enumerate(sizes) for owner in (-1, *[index] * size)]
    is_placeholder, claims = torch.tensor([owners]) >= 0, [Claim(0, size) for size in sizes]
    assert assign_placeholders(is_placeholder, claims).tolist() == [owners]
    cached = data.draw(st.integers(0, len(sizes)))
    past = sum(sizes[:cached]) + cached
    assert uncached_claims(is_placeholder, claims, past) == list(range(cached, len(sizes)))
    assert uncached_claims(is_placeholder, claims[cached:], past) == list(range(len(sizes) - cached))
