"""Attention and the towers' MLP through the CPU kernels, for a model that `optimize` or an engine has packed."""

import torch
from torch import Tensor, nn

from ..integrations.torch import is_observed
from ..kernels.cpu.packed_linear import PackedLinear, is_native_half, needs_gradient
from ..kernels.cpu.program import GELU_FORMS, Program
from .mlp import MLP
from .sdpa import sdpa_attention
from .visibility import Visibility

FEW_QUERIES = 16  # the kernel takes about so many at a time, and torch is faster with fewer


def native_attention(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None, in_integers: bool = False
) -> Tensor:
    batch, heads, queries, head_dim = query.shape
    suits = queries >= FEW_QUERIES and key.numel() and query.is_cpu and not is_native_half(query.dtype)
    if not suits or needs_gradient(query, key, value):
        return sdpa_attention(query, key, value, visibility)
    spans: Tensor | None
    if visibility is None:
        spans = torch.tensor([[0], [key.shape[2]]]).repeat(batch, 1, queries)
    elif (spans := visibility.derived(spans_of)) is None:
        return sdpa_attention(query, key, value, visibility)
    output, program = torch.empty(batch, queries, heads, head_dim, dtype=torch.float32), Program()
    parts = (part.float() if part.stride(-1) == 1 else part.float().contiguous() for part in (query, key, value))
    for queried, keys, values, own_spans, mixed in zip(*parts, spans, output, strict=True):
        program.span_attention(queried, keys, values, own_spans, mixed, in_integers)
    program.run()
    return output.transpose(1, 2).to(query.dtype)


def multiplies_in_integers(module: nn.Module) -> bool:
    """As a packed tower does if its user chose `bits`."""
    return any(isinstance(layer, PackedLinear) and layer.packed.in_integers for layer in module.modules())


def spans_of(visibility: Visibility) -> Tensor | None:
    """(batch, 2, queries), unless some key expires."""
    if (visibility.expiry < visibility.queries).any():
        return None
    return torch.stack([visibility.start, visibility.stop], dim=1).long()


class TowerMLP(MLP):
    """torch's GELU would take a tenth of a packed tower's time."""

    def __init__(self, width: int, inner: int, activation: str) -> None:
        super().__init__(width, inner, activation)
        self.activation_name = activation

    def forward(self, hidden: Tensor) -> Tensor:
        first, second = self.fc1, self.fc2
        if not isinstance(first, PackedLinear) or not isinstance(second, PackedLinear) or needs_gradient(hidden):
            return super().forward(hidden)
        if self.activation_name not in GELU_FORMS or any(map(is_observed, self.children())):
            return super().forward(hidden)
        program = Program()
        inner = first.record(program, hidden.flatten(0, -2).float().contiguous())
        program.gelu(inner, self.activation_name)
        output = second.record(program, inner)
        program.run()
        return output.view(hidden.shape).to(hidden.dtype)
