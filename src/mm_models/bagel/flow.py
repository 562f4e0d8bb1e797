"""Guided Euler steps from noise to latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..generation.drawing import with_progress
from ..layers.step import Step
from ..layers.visibility import Visibility
from .decoder import Routing
from .latents import shifted

RENORMS = ("global", "channel", "text_channel")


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


@dataclass
class Canvas:
    latents: Tensor  # (rows, columns, features) in float32
    contexts: Contexts
    guidance: Guidance


class PackedContexts(NamedTuple):
    """A read-only cache for blocks that lie end to end in one row. It puts each block's context before it."""

    contexts: Sequence[Context]
    lengths: list[int]  # of the blocks

    def update(self, keys: Tensor, values: Tensor, slot: int, /) -> tuple[Tensor, Tensor]:
        def joined(new: Tensor, kind: int) -> Tensor:
            pairs = zip(self.contexts, new[0].split(self.lengths, dim=1), strict=True)
            return torch.cat([part for context, block in pairs for part in (context.layers[slot][kind], block)], 1)[
                None
            ]

        return joined(keys, 0), joined(values, 1)


def velocities(model: Any, blocks: Sequence[Tensor], contexts: Sequence[Context]) -> Sequence[Tensor]:
    """Each block of latent embeddings (patches, width) after its context, all in one pass without padding."""
    device = blocks[0].device
    marker_ids = [model.config.token_id(field) for field in ("block_start_token_id", "block_end_token_id")]
    markers = model.get_input_embeddings()(torch.tensor(marker_ids, device=device)).to(device)
    # A block has one position and sees all of itself, so both markers may as well come first.
    embeds = torch.cat([part for block in blocks for part in (markers, block)])[None]
    is_latent = torch.cat([torch.arange(2 + len(block), device=device) >= 2 for block in blocks])[None]
    lengths = [2 + len(block) for block in blocks]

    def for_each_token(values: Tensor) -> Tensor:
        return values.repeat_interleave(torch.tensor(lengths))[None].to(device)

    spans = torch.tensor([context.length for context in contexts]) + torch.tensor(lengths)
    stop = spans.cumsum(0)
    step = Step(
        backend=model.backend,
        visibility=Visibility.spans(for_each_token(stop - spans), for_each_token(stop), int(stop[-1])),
        positions=for_each_token(torch.tensor([context.position for context in contexts])),
        cache=PackedContexts(contexts, lengths),
        context=Routing.of(is_latent),
    )
    hidden = model.language_model(embeds, step)
    predicted = model.generation.velocity_proj(hidden[is_latent.to(hidden.device)])
    return predicted.float().split([len(block) for block in blocks])


def denoise(model: Any, canvases: Sequence[Canvas], steps: int, shift: float, progress: bool) -> None:
    """Move every canvas from time 1, which is noise, to time 0."""
    times = shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float32), shift)
    for time, next_time in with_progress(list(pairwise(times)), progress):
        needed = [canvas.guidance.needed(canvas.contexts, time) for canvas in canvases]
        embedded = [model.generation(canvas.latents, time) for canvas in canvases]
        blocks = [block for block, contexts in zip(embedded, needed, strict=True) for _ in contexts]
        predicted = iter(velocities(model, blocks, [context for contexts in needed for context in contexts]))
        for canvas, contexts in zip(canvases, needed, strict=True):
            velocity = canvas.guidance(*islice(predicted, len(contexts))).to(canvas.latents.device)
            canvas.latents = canvas.latents - (time - next_time) * velocity.view_as(canvas.latents)
