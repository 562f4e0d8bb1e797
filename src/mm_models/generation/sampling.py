"""Random choices that give each row of a batch what it would get alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ..errors import InputError

GeneratorChoice: TypeAlias = torch.Generator | Sequence[torch.Generator] | None
RowGenerators: TypeAlias = Sequence[torch.Generator | None]


def row_generators(generator: GeneratorChoice, rows: int) -> RowGenerators:
    if not isinstance(generator, Sequence):
        return [generator] * rows
    if len(generator) != rows:
        raise InputError(f"Got {len(generator)} generators for {rows} pictures. Pass one, or one for each picture.")
    return generator


def blank_for(generator: torch.Generator | None, shape: Sequence[int], device: torch.device) -> Tensor:
    """Memory that the generator can fill: a CPU generator gives the same numbers whatever the model runs on."""
    return torch.empty(tuple(shape), dtype=torch.float32, device=device if generator is None else generator.device)


def normal(shape: Sequence[int], generator: torch.Generator | None, device: torch.device) -> Tensor:
    return blank_for(generator, shape, device).normal_(generator=generator).to(device)


@dataclass(frozen=True)
class Sampler:
    generators: RowGenerators
    do_sample: bool = True
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None

    def __post_init__(self) -> None:
        if self.do_sample and not 0 < self.temperature < math.inf:
            raise InputError(f"temperature must be positive, not {self.temperature}. For none, pass do_sample=False.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k is not None and not (type(self.top_k) is int and self.top_k >= 0):
            raise InputError(f"top_k must be a whole number that is not negative, but is {self.top_k!r}.")

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        """A logits processor whose argmax is a sample (the Gumbel trick), so no step waits for the device."""
        if not self.do_sample:
            return scores
        scores = self.truncated(scores.float() / self.temperature)
        blanks = ((blank_for(generator, scores.shape[1:], scores.device), generator) for generator in self.generators)
        waits = torch.stack([blank.exponential_(generator=generator) for blank, generator in blanks])
        if waits.is_cpu and scores.is_cuda:  # only pinned memory stays valid while a copy is under way
            waits = waits.pin_memory().to(scores.device, non_blocking=True)
        return scores - waits.to(scores.device).clamp(min=1e-30).log()

    def truncated(self, scores: Tensor) -> Tensor:
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p is not None and self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        return scores

    def log_probs(self, scores: Tensor, chosen: Tensor) -> Tensor:
        """Of sampling `chosen` (rows,) from `scores` (rows, vocabulary)."""
        scores = scores.float() / self.temperature
        # Rounding, or an update, may have pushed a token that was sampled just out of the nucleus.
        is_possible = self.truncated(scores.detach()).isfinite().scatter(1, chosen[:, None], True)
        return scores.masked_fill(~is_possible, -math.inf).log_softmax(1).gather(1, chosen[:, None])[:, 0]
