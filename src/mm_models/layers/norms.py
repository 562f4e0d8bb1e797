"""RMSNorm, and the two other norms that families apply to queries and keys.

Under tensor parallelism those two see only some of the heads. Every rank keeps their whole weights, and uses its part.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..integrations.deepspeed import shard_group


class RMSNorm(nn.Module):
    """Normalises in float32 and casts back before the weight, as all five references do."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.is_cuda and hidden.dtype == self.weight.dtype:
            with torch.autocast("cuda", enabled=False):  # one kernel, which rounds only once
                return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)
        precise = hidden.float()
        scale = (precise.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (precise * scale).to(hidden.dtype) * self.weight


class AcrossHeadsRMSNorm(RMSNorm):
    """One norm over all the heads of a token together."""

    def forward(self, hidden: Tensor) -> Tensor:  # (..., heads, head_dim)
        flat = hidden.flatten(-2)
        if flat.shape[-1] == len(self.weight):
            return super().forward(flat).view_as(hidden)
        precise = flat.float()
        squares = SumOverRanks.apply(precise.square().sum(-1, keepdim=True))
        scale = (squares / len(self.weight) + self.eps).rsqrt()
        return ((precise * scale).to(hidden.dtype) * own_part(self.weight, flat.shape[-1])).view_as(hidden)


class PerHeadLayerNorm(nn.Module):
    """LayerNorm over each head, with a weight and a bias for each head."""

    def __init__(self, heads: int, head_dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads, head_dim))
        self.bias = nn.Parameter(torch.zeros(heads, head_dim))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:  # (..., heads, head_dim)
        weight, bias = (own_part(whole, hidden.shape[-2]) for whole in (self.weight, self.bias))
        return F.layer_norm(hidden, hidden.shape[-1:], eps=self.eps) * weight + bias


def own_part(whole: Tensor, length: int) -> Tensor:
    return whole if length == len(whole) else whole.split(length)[dist.get_rank(shard_group())]


class SumOverRanks(torch.autograd.Function):
    """Each rank uses the sum for its own heads, so the gradients are summed as well."""

    @staticmethod
    def forward(_: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=shard_group())
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return SumOverRanks.apply(gradient)
