"""Guided Euler steps from noise to latents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..core.model import MultimodalModel
from ..errors import InputError
from ..generation.drawing import DrawingOutput, with_progress
from ..layers.visibility import Visibility
from .latents import shifted
from .mot import MarkerRouting, MoTDecoder, MoTStep
from .sde import Exploration, FlowLikelihood

RENORMS = ("global", "channel", "text_channel")
# Of the step cache.
WARM_UP_STEPS = 5  # all computed
INTERVAL = 3  # afterwards one step in so many is computed
MAX_ORDER = 6


class Context(NamedTuple):
    """What a noisy block attends to. It stays the same at every step."""

    layers: list[tuple[Tensor, Tensor]]  # keys and values (heads, length, head_dim)
    position: int  # the block's

    @property
    def length(self) -> int:
        return self.layers[0][0].shape[1]


class Contexts(NamedTuple):
    full: Context
    without_text: Context
    without_images: Context | None  # None where it equals the full one


@dataclass(frozen=True)
class Guidance:
    text_scale: float
    image_scale: float
    interval: tuple[float, float]
    renorm: str
    renorm_min: float

    def __post_init__(self) -> None:
        if self.renorm not in RENORMS:
            raise InputError(f"guidance_renorm must be one of {', '.join(RENORMS)}, not {self.renorm!r}.")
        if len(self.interval) != 2 or self.interval[0] > self.interval[1]:
            raise InputError(f"guidance_interval must be (low, high), not {self.interval}.")
        if not 0 <= self.renorm_min <= 1:
            raise InputError(f"guidance_renorm_min must be between 0 and 1, not {self.renorm_min}.")

    def needed(self, contexts: Contexts, time: Tensor) -> list[Context]:
        if not (self.text_scale > 1 and self.interval[0] < time <= self.interval[1]):
            return [contexts.full]
        if self.image_scale <= 1 or contexts.without_images is None:
            return [contexts.full, contexts.without_text]
        return [contexts.full, contexts.without_text, contexts.without_images]

    def __call__(
        self, full: Tensor, without_text: Tensor | None = None, without_images: Tensor | None = None
    ) -> Tensor:
        """The guided velocity (patches, features) of one picture, from those of the `needed` contexts."""
        if without_text is None:
            return full
        imageless = full if without_images is None else without_images

        def by_images(velocity: Tensor) -> Tensor:
            return imageless + self.image_scale * (velocity - imageless) if self.image_scale > 1 else velocity

        def renormalised(velocity: Tensor) -> Tensor:
            over = (0, 1) if self.renorm == "global" else 1
            ratio = full.norm(dim=over, keepdim=True) / (velocity.norm(dim=over, keepdim=True) + 1e-8)
            return velocity * ratio.clamp(self.renorm_min, 1)

        by_text = without_text + self.text_scale * (full - without_text)
        return by_images(renormalised(by_text)) if self.renorm == "text_channel" else renormalised(by_images(by_text))


class TaylorSeries:
    """The last layer's output for one picture under one context, as a function of the step.

    TaylorSeer (Liu et al., 2025): it changes smoothly along the flow, so most steps extrapolate it.
    """

    def __init__(self) -> None:
        self.step = self.last_computed = 0
        self.derivatives: list[Tensor] = []  # finite differences; the first is the output itself

    @property
    def must_compute(self) -> bool:
        return self.step < WARM_UP_STEPS or self.step - self.last_computed >= INTERVAL

    def record(self, output: Tensor) -> Tensor:
        earlier = self.derivatives[:MAX_ORDER] if self.step >= WARM_UP_STEPS - 1 else []
        self.derivatives = [output.float()]
        for old in earlier:
            self.derivatives.append((self.derivatives[-1] - old) / (self.step - self.last_computed))
        self.last_computed = self.step
        self.step += 1
        return output

    def extrapolate(self) -> Tensor:
        distance = self.step - self.last_computed
        self.step += 1
        first, *rest = (term * distance**order / math.factorial(order) for order, term in enumerate(self.derivatives))
        return sum(rest, first)


@dataclass
class Canvas:
    latents: Tensor  # (rows, columns, features) in float32
    contexts: Contexts
    guidance: Guidance
    step_cache: defaultdict[int, TaylorSeries] | None = None  # by the index of the context in `Guidance.needed`
    exploration: Exploration | None = None

    def take_step(self, times: Tensor, index: int, velocity: Tensor) -> None:
        if self.exploration is not None and index in self.exploration.window:
            self.latents = self.exploration.take_step(times, index, self.latents, velocity)
        else:
            self.latents = self.latents - (times[index] - times[index + 1]) * velocity

    def guided(self, velocities: Sequence[Tensor]) -> Tensor:
        return self.guidance(*velocities).to(self.latents.device).view_as(self.latents)


class PackedContexts(NamedTuple):
    """A read-only KV cache for blocks that lie end to end in one row. It puts each block's context before it."""

    contexts: Sequence[Context]
    lengths: list[int]  # of the blocks

    def update(self, keys: Tensor, values: Tensor, layer_index: int, /) -> tuple[Tensor, Tensor]:
        all_keys, all_values = [], []
        blocks = zip(self.contexts, keys[0].split(self.lengths, 1), values[0].split(self.lengths, 1), strict=True)
        for context, block_keys, block_values in blocks:
            context_keys, context_values = context.layers[layer_index]
            all_keys += [context_keys, block_keys]
            all_values += [context_values, block_values]
        return torch.cat(all_keys, dim=1)[None], torch.cat(all_values, dim=1)[None]


class BlockDecoder:
    """Passes blocks of latents through the decoder, each after its context, in one unpadded row.

    Laying out a row waits for the device, so a layout is kept for as long as it serves.
    """

    def __init__(self, model: MultimodalModel, device: torch.device) -> None:
        self.model = model
        marker_ids = [model.config.token_id(name) for name in ("block_start_token_id", "block_end_token_id")]
        self.markers = model.get_input_embeddings()(torch.tensor([marker_ids], device=device))[0]
        self.steps: dict[tuple[int, ...], MoTStep] = {}

    def __call__(self, blocks: Sequence[Tensor], contexts: Sequence[Context]) -> list[Tensor]:
        """The last layer's output for each block (patches, width)."""
        # A block has one position and sees all of itself, so both markers may as well come first.
        embeds = torch.cat([part for block in blocks for part in (self.markers.to(block.device), block)])[None]
        lengths = [2 + len(block) for block in blocks]
        if (layout := (*lengths, *map(id, contexts))) not in self.steps:
            self.steps = {layout: self.lay_out(lengths, contexts, embeds.device)}
        hidden = self.model.language_model(embeds, self.steps[layout], normalize=False)[0]
        return [block[2:] for block in hidden.split(lengths)]

    def lay_out(self, lengths: list[int], contexts: Sequence[Context], device: torch.device) -> MoTStep:
        def for_each_token(values: Tensor) -> Tensor:  # (blocks,) to (1, tokens)
            return values.repeat_interleave(torch.tensor(lengths))[None].to(device)

        spans = torch.tensor([context.length for context in contexts]) + torch.tensor(lengths)
        stop = spans.cumsum(0)
        starts = torch.tensor([0, *lengths[:-1]]).cumsum(0)
        return MoTStep(
            backend="repeated" if self.model.backend == "sdpa" else self.model.backend,
            visibility=Visibility.spans(for_each_token(stop - spans), for_each_token(stop), int(stop[-1])),
            positions=for_each_token(torch.tensor([context.position for context in contexts])),
            cache=PackedContexts(contexts, lengths),
            routing=MarkerRouting((starts[:, None] + torch.arange(2)).flatten().to(device)),
        )


def velocities(decode_blocks: BlockDecoder, canvases: Sequence[tuple[Canvas, Tensor]]) -> list[list[Tensor]]:
    """For each canvas and its time, the velocity (patches, features) under each context that its guidance needs."""
    model = decode_blocks.model
    needed = [canvas.guidance.needed(canvas.contexts, time) for canvas, time in canvases]
    blocks, contexts, series = [], [], []
    for (canvas, time), own_contexts in zip(canvases, needed, strict=True):
        embedded = model.generation(canvas.latents, time)
        for index, context in enumerate(own_contexts):
            series.append(TaylorSeries() if canvas.step_cache is None else canvas.step_cache[index])
            if series[-1].must_compute:  # as a new one always must
                blocks.append(embedded)
                contexts.append(context)
    computed = iter(decode_blocks(blocks, contexts) if blocks else [])
    outputs = [own.record(next(computed)) if own.must_compute else own.extrapolate() for own in series]

    assert isinstance(model.language_model, MoTDecoder)
    normed = model.language_model.generation(torch.cat([output.to(embedded.dtype) for output in outputs]))
    predicted = iter(model.generation.velocity_proj(normed).float().split([len(output) for output in outputs]))
    return [list(islice(predicted, len(own_contexts))) for own_contexts in needed]


class Denoising:
    """Moves canvases from time 1, which is noise, to time 0."""

    def __init__(
        self, model: MultimodalModel, canvases: Sequence[Canvas], steps: int, shift: float, progress: bool
    ) -> None:
        self.canvases = canvases
        self.progress = progress
        self.done, self.total = 0, steps
        self.times = shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float32), shift)
        self.decode_blocks = BlockDecoder(model, canvases[0].latents.device)
        branches = [len(canvas.guidance.needed(canvas.contexts, self.times[0])) for canvas in canvases]
        self.tokens = sum(n * canvas.latents[..., 0].numel() for n, canvas in zip(branches, canvases, strict=True))

    def advance(self, others: Sequence[Self] = (), max_tokens: int | None = None) -> None:
        flows = [self, *others]
        timed = [(canvas, flow.times[flow.done]) for flow in flows for canvas in flow.canvases]
        passes = 1 if max_tokens is None else -(-sum(flow.tokens for flow in flows) // max_tokens)
        count = -(-len(timed) // passes)
        parts = [velocities(self.decode_blocks, timed[first : first + count]) for first in range(0, len(timed), count)]
        predicted = chain.from_iterable(parts)
        for flow in flows:
            for canvas in flow.canvases:
                canvas.take_step(flow.times, flow.done, canvas.guided(next(predicted)))
            flow.done += 1

    def run(self) -> None:
        for _ in with_progress(range(self.total), self.progress):
            self.advance()

    def likelihood(self, drawn: Sequence[DrawingOutput]) -> FlowLikelihood:
        """All noisy steps in one pass. Picture i belongs to canvas i."""
        transitions, timed = [], []
        for canvas, output in zip(self.canvases, drawn, strict=True):
            assert output.transitions is not None
            transitions += output.transitions[0]
            timed += [(replace(canvas, latents=own.before), own.step.time) for own in output.transitions[0]]
        predicted = zip(transitions, timed, velocities(self.decode_blocks, timed), strict=True)
        means = [own.step.mean(own.before, canvas.guided(branches)) for own, (canvas, _), branches in predicted]
        return FlowLikelihood(transitions, means, len(drawn))
