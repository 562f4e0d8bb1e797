"""BAGEL's `generate_images`: its arguments, and the authors' defaults for them."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..generation.drawing import (
    DrawingForCausalLM,
    DrawingOutput,
    DrawingSteps,
    check_options,
    grid_shape,
    stepwise,
    warn_untrained,
)
from ..generation.sampling import GeneratorChoice, Sampler, normal, row_generators
from ..processing.image_batch import PreparedImage, Purpose, unpack_images
from ..processing.processor import MultimodalProcessor
from .configuration import ResizeLimits
from .contexts import Prefill, guidance_contexts
from .flow import Canvas, Denoising, Guidance
from .step_cache import TaylorSeries

TEXT_TO_IMAGE = Guidance(text_scale=4.0, image_scale=1.0, interval=(0.4, 1.0), renorm="global", renorm_min=0.0)
EDITING = Guidance(text_scale=4.0, image_scale=2.0, interval=(0.0, 1.0), renorm="text_channel", renorm_min=0.0)
THOUGHT_TEMPERATURE = 0.3


@stepwise
def generate_images(
    model: DrawingForCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    pixel_values: Tensor | None = None,
    image_sizes: Tensor | None = None,
    *,
    guidance_scale: float | None = None,
    image_guidance_scale: float | None = None,
    guidance_interval: tuple[float, float] | None = None,
    guidance_renorm: str | None = None,
    guidance_renorm_min: float | None = None,
    num_images_per_prompt: int = 1,
    generator: GeneratorChoice = None,
    height: int | None = None,
    width: int | None = None,
    num_inference_steps: int = 49,
    timestep_shift: float = 3.0,
    step_cache: bool = False,
    latents: Tensor | None = None,
    sample_posterior: bool = True,
    think: bool = False,
    max_think_tokens: int = 999,
    do_sample: bool = False,
    processor: MultimodalProcessor[Any] | None = None,
    progress_bar: bool = False,
) -> DrawingSteps:
    """Draw each prompt of `apply_chat_template(..., generation_mode="image")`. A prompt with pictures is an edit.

    Each row takes its own defaults: `EDITING` and the size of its last picture, or `TEXT_TO_IMAGE` and the largest
    square. `latents` is the starting noise (pictures, patches, features). `do_sample` concerns only the thought.
    `step_cache` extrapolates two steps in three, which approximates.
    """
    counts = {"num_images_per_prompt": num_images_per_prompt, "num_inference_steps": num_inference_steps}
    scales = {"guidance_scale": guidance_scale, "image_guidance_scale": image_guidance_scale}
    check_options(counts | {"max_think_tokens": max_think_tokens}, scales)
    if not 0 < timestep_shift < math.inf:
        raise InputError(f"timestep_shift must be positive, not {timestep_shift}.")
    if think and processor is None:
        raise InputError("think=True needs processor=, because the thought is tokenised again.")
    ids, mask = model.drawing_prompt(input_ids, attention_mask, pixel_values, image_sizes)
    sources = last_sources(unpack_images(pixel_values, image_sizes), len(ids))
    asked = (guidance_scale, image_guidance_scale, guidance_interval, guidance_renorm, guidance_renorm_min)
    changes: dict[str, Any] = {name: v for name, v in zip(vars(EDITING), asked, strict=True) if v is not None}
    guidances = [replace(EDITING if source else TEXT_TO_IMAGE, **changes) for source in sources]
    grids = [latent_grid(source, height, width, model.config.latent_limits) for source in sources]

    prompt_of = [prompt for prompt in range(len(ids)) for _ in range(num_images_per_prompt)]
    generators = row_generators(generator, len(prompt_of))
    shapes = [(*grids[prompt], model.model.generation.features) for prompt in prompt_of]
    if latents is None:
        noise = [normal(shape, own, ids.device) for shape, own in zip(shapes, generators, strict=True)]
    else:
        noise = given_noise(latents.to(ids.device, torch.float32), shapes)

    # The pictures of one prompt share its prefill, and so the sample of its source pictures' posterior.
    posterior = {"sample_posterior": sample_posterior, "generators": generators[::num_images_per_prompt]}
    pixel_values = None if pixel_values is None else pixel_values.to(ids.device)
    full = Prefill.of(model, ids, mask, pixel_values=pixel_values, image_sizes=image_sizes, **posterior)
    thoughts, row_of = None, prompt_of
    if processor is not None and think:
        full.select(ids.new_tensor(prompt_of))
        sampler = Sampler(generators, do_sample, THOUGHT_TEMPERATURE)
        thoughts = yield from full.think(processor.tokenizer, sampler, max_think_tokens)
        row_of = list(range(len(prompt_of)))
    guides_images = any(guidance.text_scale > 1 and guidance.image_scale > 1 for guidance in guidances)
    contexts = guidance_contexts(full, ids.shape[1], guides_images)

    canvases = [Canvas(noise[i], contexts[row_of[i]], guidances[prompt]) for i, prompt in enumerate(prompt_of)]
    for canvas in canvases:
        canvas.step_cache = defaultdict(TaylorSeries) if step_cache else None
    yield Denoising(model.model, canvases, num_inference_steps, timestep_shift, progress_bar)
    drawn = [canvas.latents for canvas in canvases]
    flat = pad_sequence([grid.flatten(0, 1) for grid in drawn], batch_first=True)
    return DrawingOutput(model.decode_images(drawn), latents=flat, thoughts=thoughts)


def last_sources(images: list[PreparedImage], prompts: int) -> list[PreparedImage | None]:
    """For each prompt, the last picture that it gives to edit."""
    last = {image.row: image for image in images if image.geometry.purpose == Purpose.CONDITION}
    if any(image.row not in last for image in images):
        raise InputError('To edit a picture, encode the prompt with generation_mode="image".')
    return [last.get(row) for row in range(prompts)]


def latent_grid(
    source: PreparedImage | None, height: int | None, width: int | None, limits: ResizeLimits
) -> tuple[int, int]:
    usual = (source.geometry.height, source.geometry.width) if source else (limits.longest, limits.longest)
    size = (usual[0] if height is None else height, usual[1] if width is None else width)
    grid = grid_shape(*size, limits.stride, limits.longest)
    if size != usual and max(size) < limits.longest and min(size) < limits.shortest:
        warn_untrained(*size, f"{limits.shortest} to {limits.longest} pixels a side")
    return grid


def given_noise(latents: Tensor, shapes: list[tuple[int, int, int]]) -> list[Tensor]:
    wanted = (len(shapes), max(rows * columns for rows, columns, _ in shapes), shapes[0][2])
    if latents.shape != wanted:
        raise InputError(f"latents has shape {tuple(latents.shape)}, but these pictures need {wanted}.")
    return [noise[: shape[0] * shape[1]].reshape(shape) for noise, shape in zip(latents, shapes, strict=True)]
