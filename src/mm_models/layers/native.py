"""Attention through the CPU kernels, for a model that `optimize` or an engine has packed."""

import torch
from torch import Tensor

from ..kernels.cpu.packed_linear import is_native_half, needs_gradient
from ..kernels.cpu.program import Program
from .sdpa import sdpa_attention
from .visibility import Visibility

FEW_QUERIES = 16  # the kernel takes about so many at a time, and torch is faster with fewer


def native_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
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
        program.span_attention(queried, keys, values, own_spans, mixed)
    program.run()
    return output.transpose(1, 2).to(query.dtype)


def spans_of(visibility: Visibility) -> Tensor | None:
    """(batch, 2, queries), unless some key expires."""
    if (visibility.expiry < visibility.queries).any():
        return None
    return torch.stack([visibility.start, visibility.stop], dim=1).long()
