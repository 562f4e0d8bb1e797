from concurrent.futures import CancelledError

import pytest
import torch
from torch.testing import assert_close

from mm_models import Engine
from tests.checkpoints import DRAWING, EDITING
from tests.conversations import ENCODE, ONE_PICTURE, SMALL, TEXT_ONLY, user
from tests.engine.helpers import alone, kv_memory_for, lengthy, paused, spy
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at")


def quick(name, **options):
    return options | ({"num_inference_steps": 6, "height": 32, "width": 48} if name == "bagel" else {})


def drawn_alone(model, processor, messages, seed, **options):
    think = options.get("think", False)
    inputs = processor.apply_chat_template(messages, generation_mode="image", think=think, **ENCODE)
    seeds = range(seed, seed + options.get("num_images_per_prompt", 1))
    options |= {"processor": processor} if think else {}
    return model.generate_images(**inputs, **options, generator=[torch.Generator().manual_seed(own) for own in seeds])


def assert_same(found, wanted):
    assert_close(
        (found.tokens, found.latents), (wanted.tokens, wanted.latents), atol=1e-4, rtol=1e-4, check_device=False
    )
    assert [image.size for image in found.images] == [image.size for image in wanted.images]
    assert found.thoughts == wanted.thoughts


def mixed_drawings(name):
    drawings = [(TEXT_ONLY, 0, {}), ([user("A pear.")], 5, {"guidance_scale": 2.0, "num_images_per_prompt": 2})]
    drawings.append((TEXT_ONLY, 1, {"guidance_scale": 1.0}))
    if name in EDITING:
        drawings.append(([user(SMALL, "Make it red.")], 2, {}))
    special = (
        {"think": True, "max_think_tokens": 4, "do_sample": True} if name == "bagel" else {"top_k": 5, "top_p": 0.7}
    )
    drawings.append((TEXT_ONLY, 3, special))
    return [(messages, seed, quick(name, **options)) for messages, seed, options in drawings]


@pytest.mark.parametrize("name", DRAWING)
def test_drawings_share_steps_with_each_other_and_with_text(load, name):
    model, processor = load(name)
    model.bfloat16().float()
    drawings, events = mixed_drawings(name), []
    wanted = [drawn_alone(model, processor, messages, seed, **options) for messages, seed, options in drawings]
    text = alone(model, processor, ONE_PICTURE, **lengthy(12))
    with Engine(model, processor, max_num_batched_tokens=1024) as engine, paused(engine):
        futures = [
            engine.draw(messages, seed=seed, on_progress=lambda *done, n=n: events.append((n, *done)), **options)
            for n, (messages, seed, options) in enumerate(drawings)
        ]
        answer = engine.submit(ONE_PICTURE, logits_processor=spy(events, ("text",)), **lengthy(12))
    for future, own in zip(futures, wanted, strict=True):
        assert_same(future.result(), own)
    assert answer.result().token_ids == text
    first_end = next(index for index, event in enumerate(events) if event[0] == 0 and event[1] == event[2])
    assert {0, 1, 2, "text"} <= {event[0] for event in events[:first_end]}


@pytest.mark.parametrize("name", sweep(["janus_pro_hf", "chameleon_anole"], "janus_pro_hf"))
def test_a_preempted_picture_is_drawn_on_as_it_would_have_been(load, name):
    model, processor = load(name)
    wanted = [drawn_alone(model, processor, TEXT_ONLY, seed) for seed in range(6)]
    for pages in range(6, 40, 2):  # the least that takes two pictures at a time
        with Engine(model, processor, kv_memory=kv_memory_for(model, processor, pages), reuse_memory=0) as engine:
            with paused(engine):
                futures = [engine.draw(TEXT_ONLY, seed=seed) for seed in range(6)]
            scheduler = engine.core.scheduler
        if scheduler.preemptions:
            break
        assert futures[0].exception() is None or "kv_memory" in str(futures[0].exception())
    assert scheduler.preemptions and not scheduler.pool.references
    for future, own in zip(futures, wanted, strict=True):
        assert_same(future.result(), own)


@pytest.mark.parametrize("name", DRAWING)
def test_a_cancelled_or_failed_drawing_leaves_the_rest(load, name):
    model, processor = load(name)
    options, seen = quick(name), []
    wanted = drawn_alone(model, processor, TEXT_ONLY, 0, **options)
    with Engine(model, processor) as engine:
        with paused(engine):
            begun = engine.draw(TEXT_ONLY, on_progress=lambda *_: seen.append(begun.cancel()), **options)
            good = engine.draw(TEXT_ONLY, seed=0, **options)
            bad = engine.draw(TEXT_ONLY, guidance_scale=-1.0, **options)
            assert engine.draw(TEXT_ONLY, **options).cancel()
            with pytest.raises(ValueError, match="colour"):
                engine.draw(TEXT_ONLY, colour="red")
        assert_same(good.result(), wanted)
        assert engine.running == engine.waiting == len(engine.core.scheduler.pool.references) == 0
    assert len(seen) == 1
    for future, error in ((begun, CancelledError), (bad, ValueError)):
        with pytest.raises(error):
            future.result()


def test_many_pictures_of_a_flow_pass_within_the_token_budget(load):
    model, processor = load("bagel")
    options, lengths = quick("bagel", num_images_per_prompt=4), []
    wanted = drawn_alone(model, processor, TEXT_ONLY, 0, **options)
    model.model.language_model.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    drawn_alone(model, processor, TEXT_ONLY, 0, **options | {"num_inference_steps": 1})
    at_once = lengths[-1]
    with Engine(model, processor, max_num_batched_tokens=at_once // 8) as engine:
        assert_same(engine.draw(TEXT_ONLY, seed=0, **options).result(), wanted)
    assert max(lengths[-24:]) == at_once // 4


def test_a_model_that_cannot_draw_says_so_at_once(tiny):
    with Engine(*tiny("smolvlm")) as engine, pytest.raises(ValueError, match="draw"):
        engine.draw(TEXT_ONLY)
