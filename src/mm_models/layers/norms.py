"""RMSNorm, and the two other norms that families apply to queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """Normalises in float32 and casts back before the weight, as all five references do."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        precise = hidden.float()
        scale = (precise.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (precise * scale).to(hidden.dtype) * self.weight


class AcrossHeadsRMSNorm(RMSNorm):
    """One norm over all the heads of a token together."""

    def forward(self, hidden: Tensor) -> Tensor:  # (..., heads, head_dim)
        return super().forward(hidden.flatten(-2)).view_as(hidden)


class PerHeadLayerNorm(nn.Module):
    """LayerNorm over each head, with a weight and a bias for each head."""

    def __init__(self, heads: int, head_dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads, head_dim))
        self.bias = nn.Parameter(torch.zeros(heads, head_dim))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:  # (..., heads, head_dim)
        return F.layer_norm(hidden, hidden.shape[-1:], eps=self.eps) * self.weight + self.bias
