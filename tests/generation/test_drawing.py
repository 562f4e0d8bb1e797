import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mm_models import ConversationCollator
from mm_models.generation.sampling import Sampler
from tests.checkpoints import DRAWING, EDITING, FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE, SMALL, TALL, WIDE, assistant, user

FAST = {"bagel": {"num_inference_steps": 3}}
PEAR = [user("a pear")]
each_drawer = pytest.mark.parametrize("name", DRAWING)


def draw(pair, name, conversations, seeds, side="left", **options):
    model, processor = pair
    inputs = processor.apply_chat_template(conversations, generation_mode="image", padding_side=side, **ENCODE)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return model.generate_images(**inputs, generator=generators, **FAST.get(name, {}), **options)


def levels(image):
    return torch.tensor(np.array(image)).int()


@each_drawer
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_picture_of_a_batch_equals_its_single_run(tiny, name, side):
    prompts = [PEAR, [user("a very long row of tall green trees")]]
    if name in EDITING:
        prompts += [[user(WIDE, "make it red")], [user("join", TALL, SMALL)]]
    together = draw(tiny(name), name, prompts, range(2 * len(prompts)), side, num_images_per_prompt=2)
    for index, prompt in enumerate(prompts):
        alone = draw(tiny(name), name, prompt, [2 * index])
        assert_close(levels(together.images[2 * index]), levels(alone.images[0]), atol=1, rtol=0)
    assert_close(levels(together.images[1]), levels(draw(tiny(name), name, PEAR, [1]).images[0]), atol=1, rtol=0)


@each_drawer
def test_the_same_seed_repeats_and_another_differs(tiny, name):
    first, again, other = (draw(tiny(name), name, PEAR, [seed]).images[0].tobytes() for seed in (0, 0, 1))
    assert first == again != other


@each_drawer
def test_guidance_one_is_no_guidance(tiny, name):
    ones = {"guidance_scale": 1} | ({"image_guidance_scale": 1} if name in EDITING else {})
    plain, nearly, guided = (
        draw(tiny(name), name, PEAR, [0], **options).images[0]
        for options in (ones, ones | {"guidance_scale": 1 + 1e-6}, {})
    )
    assert_close(levels(plain), levels(nearly), atol=1, rtol=0)
    assert plain.tobytes() != guided.tobytes()


@each_drawer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_precision_gives_finite_pixels(load, name, dtype):
    model, processor = load(name, dtype=dtype)
    decoded = []
    model.model.autoencoder.decoder.register_forward_hook(lambda *call: decoded.append(call[-1]))
    draw((model, processor), name, [user(SMALL, "redder")] if name in EDITING else PEAR, [0])
    assert decoded[0].isfinite().all()
    assert decoded[0].std() > 0


@each_drawer
def test_an_offloaded_model_draws_the_same(tiny, load, tmp_path, name):
    offloaded = load(name, device_map={"lm_head": "cpu", "model": "disk"}, offload_folder=tmp_path)
    assert_close(*(levels(draw(pair, name, PEAR, [0]).images[0]) for pair in (offloaded, tiny(name))), atol=1, rtol=0)


@each_drawer
def test_encoding_and_decoding_are_public(tiny, name):
    model, processor = tiny(name)
    inputs = processor.prepare_images([WIDE, TALL])
    grids = model.encode_images(**inputs)
    assert_close(grids[1], model.encode_images(**processor.prepare_images(TALL))[0])
    assert [[image.height, image.width] for image in model.decode_images(grids)] == inputs["image_sizes"][
        :, 0, 1:3
    ].tolist()


@each_drawer
def test_text_and_picture_answers_share_a_batch(tiny, name):
    model, processor = tiny(name)
    rows = [{"messages": [*ONE_PICTURE, assistant("A pear.")]}, {"messages": [*PEAR, assistant(TALL)]}]

    def summed_loss(rows):
        torch.manual_seed(0)
        with torch.no_grad():
            return model(**ConversationCollator(processor)(rows), num_items_in_batch=1).loss

    assert_close(summed_loss(rows), summed_loss(rows[:1]) + summed_loss(rows[1:]))


@each_drawer
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"height": 50}, "Cannot draw"),
        ({"width": 0}, "Cannot draw"),
        ({"width": 2**20}, "Cannot draw|context"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"num_images_per_prompt": 0}, "num_images_per_prompt"),
        ({"num_images_per_prompt": 2}, "1 generators for 2"),
    ],
)
def test_bad_options_are_refused(tiny, name, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        draw(tiny(name), name, PEAR, [0], **options)


@pytest.mark.parametrize("name", ["janus_pro_hf", "bagel"])
def test_an_untrained_size_is_drawn_with_a_warning(tiny, name):
    with pytest.warns(UserWarning, match="trained at"):
        assert draw(tiny(name), name, PEAR, [0], width=48, height=32).images[0].size == (48, 32)


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - set(DRAWING)))
def test_a_model_that_cannot_draw_names_those_that_can(tiny, name):
    model, processor = tiny(name)
    for attempt in (
        lambda: model.generate_images(**processor.apply_chat_template(PEAR, **ENCODE)),
        lambda: processor.apply_chat_template(PEAR, generation_mode="image", **ENCODE),
        lambda: ConversationCollator(processor)([{"messages": [*PEAR, assistant(SMALL)]}]),
    ):
        with pytest.raises(ValueError, match=r"cannot draw.*Janus-Pro, Chameleon.*BAGEL"):
            attempt()


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.4}, [1, 0, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
    ],
)
def test_the_sampler_follows_the_distribution(options, shares):
    sampler = Sampler([torch.Generator().manual_seed(0)] * 4000, **options)
    picks = sampler(None, torch.tensor([0.5, 0.3, 0.2]).log().expand(4000, 3)).argmax(-1)
    assert (picks.bincount(minlength=3) / 4000).tolist() == pytest.approx(shares, abs=0.03)
