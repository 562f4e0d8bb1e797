"""Rotary position embedding in the half-split layout: channel i pairs with channel i + head_dim / 2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.triton.elementwise import can_launch, fused_rotate


@dataclass(frozen=True)
class Llama3Scaling:
    """Long waves are slowed by `factor`, short ones kept, and those between blended."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return kept * frequencies + (1 - kept) * frequencies / self.factor


@dataclass(frozen=True)
class Rotary:
    """Not a module: frequencies kept in a buffer would be rounded by `model.to(torch.bfloat16)`."""

    head_dim: int
    theta: float
    scaling: Llama3Scaling | None = None

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines (batch, length, 1, head_dim) in float32, for `rotate`."""
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32, device=positions.device) / self.head_dim
        frequencies = 1.0 / self.theta**exponents
        if self.scaling is not None:
            frequencies = self.scaling(frequencies)
        angles = positions[..., None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    if heads.ndim == 4 and heads.shape[1] > 1 and can_launch(heads):
        return fused_rotate(heads, cos, signed_sin, False)
    return heads * cos + heads.roll(heads.shape[-1] // 2, -1) * signed_sin
