import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mm_models import MMBagelForCausalLM, MMBagelProcessor
from mm_models.bagel.blocks import arrange
from mm_models.bagel.configuration import ResizeLimits
from mm_models.bagel.flow import TaylorSeries
from mm_models.bagel.processing import fitted
from mm_models.core.model import Tokens
from mm_models.core.request_state import RequestState
from mm_models.hub.loading import Checkpoint
from mm_models.layers.step import Step
from mm_models.layers.visibility import Visibility
from tests.conversations import ENCODE, ONE_PICTURE, SMALL, user

VAE, VIT = ResizeLimits(16, 1024, 512), ResizeLimits(14, 980, 224)


@torch.no_grad()
def logits(model, processor):
    return model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits


@pytest.mark.parametrize(
    ("size", "latent", "seen"),
    [
        ((640, 427), (768, 512), (770, 518)),
        ((1000, 1000), (992, 992), (980, 980)),
        ((4000, 300), (1024, 80), (980, 70)),
    ],
)
def test_sizes_equal_the_authors(size, latent, seen):
    assert (fitted(size, VAE), fitted(latent, VIT)) == (latent, seen)


@given(st.tuples(st.integers(1, 20000), st.integers(1, 20000)), st.sampled_from([VAE, VIT]))
def test_any_size_fits_the_position_tables(size, limits):
    assert all(0 < edge <= limits.longest and edge % limits.stride == 0 for edge in fitted(size, limits))


@given(
    st.lists(st.tuples(st.sampled_from(["text", "clean", "noisy"]), st.integers(1, 4)), min_size=1, max_size=6),
    st.integers(0, 3),
)
def test_positions_and_visibility_follow_the_segments(segments, padding):
    tokens = [(index, kind) for index, (kind, length) in enumerate(segments) for _ in range(length)]
    positions, counter = [], 0
    for kind, length in segments:
        positions += range(counter, counter + length) if kind == "text" else [counter] * length
        counter += {"text": length, "clean": 1, "noisy": 0}[kind]
    sees = [
        [
            (kind != "text" or k <= q) if own == other else (other < own and kind != "noisy")
            for k, (other, kind) in enumerate(tokens)
        ]
        for q, (own, _) in enumerate(tokens)
    ]
    mask = torch.tensor([[False] * padding + [True] * len(tokens)])
    block = torch.tensor([[-1] * padding + [-1 if kind == "text" else index for index, kind in tokens]])
    noisy = torch.tensor([[False] * padding + [kind == "noisy" for _, kind in tokens]])
    causal = Step("sdpa", Visibility.causal(mask, mask.shape[1]), positions=mask.cumsum(1) - 1)
    step = arrange(causal, Tokens(block, None, mask, block, None), RequestState(), block, noisy, torch.zeros_like(mask))
    assert step.positions[0, padding:].tolist() == positions
    assert step.visibility.dense()[0, padding:].tolist() == [[False] * padding + row for row in sees]


def test_sizes_come_from_the_tensors_and_are_not_corrected_twice(tiny, tmp_path):
    model, _ = tiny("bagel")
    for folder in ("once", "twice"):
        model.save_pretrained(tmp_path / folder)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert (len(model.model.vision_model.layers), model.model.generation.positions.side) == (2, 10)
        assert (model.config.vit_config.num_hidden_layers, model.config.max_latent_size) == (3, 5)


@pytest.mark.parametrize("weights", ["indexed", "ema.safetensors", "model.safetensors"])
def test_an_older_download_with_invalid_json_loads(checkpoint, tiny, tmp_path, weights):
    shutil.copytree(checkpoint("bagel"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text('{"name": ["BAGEL-7B-MoT"],}')
    if weights != "indexed":
        (tmp_path / "model.safetensors.index.json").unlink()
        (tmp_path / "ema.safetensors").rename(tmp_path / weights)
    model = MMBagelForCausalLM.from_pretrained(tmp_path)
    assert_close(model.state_dict(), tiny("bagel")[0].state_dict())
    found = Checkpoint.find(tmp_path)
    for pair in ((model, MMBagelProcessor.from_pretrained(tmp_path)), (found.model(), found.processor())):
        assert_close(logits(*pair), logits(*tiny("bagel")))
    model.save_pretrained(tmp_path / "saved")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict(), model.state_dict())


def test_the_understanding_half_loads_alone(checkpoint, tiny):
    whole, processor = tiny("bagel")
    half, report = AutoModelForCausalLM.from_pretrained(
        checkpoint("bagel"), visual_gen=False, dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    assert not [name for name in half.state_dict() if "generation" in name or "autoencoder" in name]
    assert_close(logits(half, processor), logits(whole, processor))
    with pytest.raises(ValueError, match="visual_gen=False"):
        half.generate_images(**processor.apply_chat_template([user("a pear")], generation_mode="image", **ENCODE))


def test_think_mode_opens_with_the_authors_prompt(tiny):
    prompt = tiny("bagel")[1].apply_chat_template([user("Why?")], think=True, add_generation_prompt=True)
    assert prompt == (  # the authors' VLM_THINK_SYSTEM_PROMPT, with its space before the line break
        "<|im_start|>You should first think about the reasoning process in the mind and then provide the user with "
        "the answer. \nThe reasoning process is enclosed within <think> </think> tags, i.e. <think> reasoning process "
        "here </think> answer here<|im_end|><|im_start|>Why?<|im_end|><|im_start|>"
    )


def test_sampled_thoughts_are_returned_and_do_not_depend_on_the_batch(tiny):
    model, processor = tiny("bagel")

    def draw(conversations, seeds):
        inputs = processor.apply_chat_template(conversations, generation_mode="image", think=True, **ENCODE)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        thinking = {"think": True, "do_sample": True, "max_think_tokens": 9, "processor": processor}
        return model.generate_images(
            **inputs, **thinking, generator=generators, num_inference_steps=2, height=80, width=80
        )

    prompts = [[user("a pear")], [user(SMALL, "make it a little redder")]]
    together, alone = draw(prompts, [0, 1]), [draw(prompt, [seed]) for seed, prompt in enumerate(prompts)]
    assert together.thoughts == [single.thoughts[0] for single in alone]
    assert all(together.thoughts)
    assert_close(together.latents, torch.cat([single.latents for single in alone]), atol=1e-4, rtol=1e-4)


def test_sampled_text_has_no_top_k(tiny):
    model, processor = tiny("bagel")
    scored = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(**processor.apply_chat_template([user("Hi")], **ENCODE), do_sample=True, **scored)
    assert output.scores[0].isfinite().all()


def test_the_step_cache_computes_five_steps_and_then_every_third_and_extends_a_line_exactly():
    series, computed = TaylorSeries(), []
    for step in range(20):
        wanted = torch.tensor([2.0 + 3 * step])
        if series.must_compute:
            computed.append(step)
            series.record(wanted)
        else:
            assert_close(series.extrapolate(), wanted)
    assert computed == [0, 1, 2, 3, 4, 7, 10, 13, 16, 19]


@pytest.mark.parametrize("prompt", [[user("a pear")], [user(SMALL, "make it red")]], ids=["drawing", "editing"])
def test_the_step_cache_runs_under_half_of_the_steps_and_stays_near(load, prompt):
    model, processor = load("bagel")
    inputs, passes = processor.apply_chat_template(prompt, generation_mode="image", **ENCODE), []
    model.model.language_model.register_forward_hook(lambda *_: passes.append(1))

    def draw(**options):
        passes.clear()
        drawn = model.generate_images(
            **inputs, generator=torch.Generator().manual_seed(0), height=80, width=80, **options
        )
        return drawn.latents, len(passes)

    (exact, all_passes), (cached, fewer) = draw(), draw(step_cache=True)
    assert all_passes - fewer == 49 - 19
    assert 0 < (cached - exact).norm() < 0.1 * exact.norm()
    assert_close(draw(step_cache=True, num_inference_steps=5)[0], draw(num_inference_steps=5)[0], atol=0, rtol=0)
