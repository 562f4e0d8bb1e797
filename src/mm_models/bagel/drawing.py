"""BAGEL's `generate_images`: from prompts, options and a thought to the three contexts that guidance compares."""

import math
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedTokenizerFast

from ..core.causal_lm import MultimodalForCausalLM
from ..core.request_state import kv_layers_of, state_of
from ..core.text_generation import Constraint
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
from .blocks import held_positions
from .configuration import ResizeLimits
from .flow import Canvas, Context, Contexts, Denoising, Guidance, TaylorSeries
from .sde import Exploration

TEXT_TO_IMAGE = Guidance(text_scale=4.0, image_scale=1.0, interval=(0.4, 1.0), renorm="global", renorm_min=0.0)
EDITING = Guidance(text_scale=4.0, image_scale=2.0, interval=(0.0, 1.0), renorm="text_channel", renorm_min=0.0)
THOUGHT_TEMPERATURE = 0.3
SDE_WINDOW_SIZE = 2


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
    noise_level: float = 0.0,
    sde_window_size: int | None = None,
    latents: Tensor | None = None,
    sample_posterior: bool = True,
    think: bool = False,
    max_think_tokens: int = 999,
    thought_length: int = 0,
    do_sample: bool = False,
    processor: MultimodalProcessor[Any] | None = None,
    progress_bar: bool = False,
) -> DrawingSteps:
    """Draw each prompt of `apply_chat_template(..., generation_mode="image")`. A prompt with pictures is an edit.

    Each row takes its own defaults: `EDITING` and the size of its last picture, or `TEXT_TO_IMAGE` and the largest
    square. `latents` is the starting noise (pictures, patches, features). `do_sample` concerns only the thought.
    `step_cache` extrapolates two steps in three, which approximates. `thought_length` says how many of the prompts'
    last tokens are a thought that is written already. With a `noise_level`, `sde_window_size` adjacent steps are
    random, as Flow-GRPO needs.
    """
    counts = {"num_images_per_prompt": num_images_per_prompt, "num_inference_steps": num_inference_steps}
    scales = {"guidance_scale": guidance_scale, "image_guidance_scale": image_guidance_scale}
    window = SDE_WINDOW_SIZE if sde_window_size is None else sde_window_size
    counts |= {"max_think_tokens": max_think_tokens, "sde_window_size": window}
    check_options(counts, scales | {"noise_level": noise_level})
    if (noise_level and window > num_inference_steps) or (sde_window_size and not noise_level):
        raise InputError(f"sde_window_size needs a noise_level, and cannot exceed the {num_inference_steps} steps.")
    if not 0 < timestep_shift < math.inf:
        raise InputError(f"timestep_shift must be positive, not {timestep_shift}.")
    if think and processor is None:
        raise InputError("think=True needs processor=, because the thought is tokenised again.")
    ids, mask = model.drawing_prompt(input_ids, attention_mask, pixel_values, image_sizes)
    if not 0 <= thought_length < ids.shape[1]:
        raise InputError(f"thought_length must be from 0 to {ids.shape[1] - 1}, not {thought_length}.")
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
    thoughts = None
    row_of = prompt_of
    if processor is not None and think:
        full.select(ids.new_tensor(prompt_of))
        sampler = Sampler(generators, do_sample, THOUGHT_TEMPERATURE)
        thoughts = yield from full.think(processor.tokenizer, sampler, max_think_tokens)
        row_of = list(range(len(prompt_of)))
    guides_images = any(guidance.text_scale > 1 and guidance.image_scale > 1 for guidance in guidances)
    contexts = guidance_contexts(full, ids.shape[1] - thought_length, guides_images)

    canvases = [Canvas(noise[i], contexts[row_of[i]], guidances[prompt]) for i, prompt in enumerate(prompt_of)]
    for canvas, own in zip(canvases, generators, strict=True):
        canvas.step_cache = defaultdict(TaylorSeries) if step_cache else None
        if noise_level:
            canvas.exploration = Exploration.among(num_inference_steps, window, noise_level, own)
    yield Denoising(model.model, canvases, num_inference_steps, timestep_shift, progress_bar)
    drawn = [canvas.latents for canvas in canvases]
    flat = pad_sequence([grid.flatten(0, 1) for grid in drawn], batch_first=True)
    transitions = [canvas.exploration.transitions for canvas in canvases if canvas.exploration] or None
    return DrawingOutput(model.decode_images(drawn), latents=flat, thoughts=thoughts, transitions=transitions)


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


@dataclass
class Prefill:
    """A batch of prompts, and the cache that the model made of them."""

    model: MultimodalForCausalLM
    ids: Tensor  # (rows, length)
    mask: Tensor  # (rows, length)
    cache: DynamicCache

    @classmethod
    def of(cls, model: MultimodalForCausalLM, ids: Tensor, mask: Tensor, **images: Any) -> "Prefill":
        cache = DynamicCache()
        model.model(ids, mask, cache=cache, prompt_checked=True, **images)
        return cls(model, ids, mask, cache)

    def select(self, rows: Tensor) -> None:
        self.ids, self.mask = self.ids[rows], self.mask[rows]
        self.cache.reorder_cache(rows)

    def context(self, row: int, stop: int | None = None) -> Context:
        """The row's tokens before column `stop`."""
        columns = self.mask[row, :stop].nonzero()[:, 0].tolist()
        unbroken = columns and columns[-1] - columns[0] + 1 == len(columns)
        chosen = slice(columns[0], columns[-1] + 1) if unbroken else columns  # a slice shares the cache's memory
        layers = [(layer.keys[row][:, chosen], layer.values[row][:, chosen]) for layer in kv_layers_of(self.cache)]
        return Context(layers, len(columns) - held_positions(state_of(self.cache), row, stop))

    def think(
        self, tokenizer: PreTrainedTokenizerFast, sampler: Sampler, limit: int
    ) -> Generator[None, Any, list[str]]:
        """Let each row write a thought, and append it as the authors do: decoded, and tokenised again.

        It yields after each token.
        """
        start, end = map(self.model.config.token_id, ("text_start_token_id", "eos_token_id"))
        written = self.ids.new_full((len(self.ids), 1), start)
        constraints: list[Constraint] = [*self.model.text_constraints(), sampler]
        while written.shape[1] <= limit and not (written == end).any(1).all():
            mask = F.pad(self.mask, (0, written.shape[1]), value=True)
            scores = self.model(written[:, -1:], mask, cache=self.cache, prompt_checked=True).logits[:, -1].float()
            for constraint in constraints:
                scores = constraint(written, scores)
            written = torch.cat([written, scores.argmax(-1, keepdim=True).to(written.device)], dim=1)
            yield None
        written = written[:, 1:]
        self.cache.crop(-written.shape[1])
        finished = torch.isin(written, written.new_tensor([start, end])).cumsum(1) > 0
        thoughts = [tokenizer.decode(row[~over]) for row, over in zip(written, finished, strict=True)]

        segments = [[start, *tokenizer.encode(thought, add_special_tokens=False), end] for thought in thoughts]
        longest = max(map(len, segments))
        ids = self.ids.new_tensor([[*segment, *[end] * (longest - len(segment))] for segment in segments])
        mask = self.mask.new_tensor([[index < len(segment) for index in range(longest)] for segment in segments])
        self.ids, self.mask = torch.cat([self.ids, ids], dim=1), torch.cat([self.mask, mask], dim=1)
        self.model.model(ids, self.mask, cache=self.cache, prompt_checked=True)
        return thoughts


def guidance_contexts(full: Prefill, prompt_length: int, guides_images: bool) -> list[Contexts]:
    """For each row. Columns from `prompt_length` on hold the thought, which only the full context has."""
    token_id = full.model.config.token_id
    ids, mask = full.ids[:, :prompt_length], full.mask[:, :prompt_length]
    block_fields = ("block_start_token_id", "block_end_token_id", "image_token_id", "latent_token_id")
    is_text = mask & ~torch.isin(ids, ids.new_tensor([token_id(field) for field in block_fields]))
    contexts = []
    texts: dict[tuple[int, ...], Context] = {}
    for row in range(len(ids)):
        openings = (mask[row] & (ids[row] == token_id("text_start_token_id"))).nonzero()[:, 0].tolist()
        before_last_text = openings[-1] if openings and is_text[row, -1] else prompt_length
        without_images = None
        if guides_images and is_text[row].sum() < full.mask[row].sum():
            if (words := tuple(ids[row, is_text[row]].tolist())) not in texts:
                texts[words] = text_context(full, words)
            without_images = texts[words]
        contexts.append(Contexts(full.context(row), full.context(row, before_last_text), without_images))
    return contexts


def text_context(full: Prefill, words: tuple[int, ...]) -> Context:
    if not words:
        return full.context(0, stop=0)
    ids = full.ids.new_tensor([words])
    return Prefill.of(full.model, ids, torch.ones_like(ids, dtype=torch.bool)).context(0)
