"""The one attention function, and its plain definition."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import InputError
from ..kernels.triton.attention import fused_attention
from ..kernels.triton.availability import require_triton
from .native import native_attention
from .sdpa import planless_attention, repeated_attention, sdpa_attention
from .step import Step
from .visibility import Visibility


def attention_weights(query: Tensor, key: Tensor, visibility: Visibility | None) -> Tensor:
    """(batch, heads, queries, keys). Each key head serves a consecutive group of query heads."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if visibility is None:
        return scores.softmax(-1).to(query.dtype)
    seen = visibility.derived(Visibility.dense)[:, None]
    return (scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1) * seen).to(query.dtype)


def eager_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    return weighted_values(attention_weights(query, key, visibility), value)


def weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    return weights @ value.repeat_interleave(weights.shape[1] // value.shape[1], dim=1)


def triton_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return sdpa_attention(query, key, value, visibility)  # the kernel has no backward pass
    if visibility is None:
        return fused_attention(query, key, value, None, None, None)
    return fused_attention(query, key, value, visibility.start, visibility.stop, visibility.expiry)


# Each takes query (batch, heads, queries, head_dim), key and value (batch, key heads, keys, head_dim).
BACKENDS: dict[str, Callable[[Tensor, Tensor, Tensor, Visibility | None], Tensor]] = {
    "eager": eager_attention,
    "sdpa": sdpa_attention,
    "triton": triton_attention,
    "native": native_attention,  # stands for sdpa in a model that is packed for the CPU kernels
    "planless": planless_attention,
    "repeated": repeated_attention,
}
# Those that users choose from, and what stands for each inside a CUDA graph.
CAPTURABLE_BACKENDS = {"eager": "planless", "sdpa": "planless", "triton": "triton"}


def check_backend(name: str) -> None:
    """Refuse a backend that does not exist, or that cannot run on this machine."""
    if name not in CAPTURABLE_BACKENDS:
        raise InputError(f"Unknown attn_implementation {name!r}. Choose one of: {', '.join(CAPTURABLE_BACKENDS)}.")
    if name == "triton":
        require_triton()


def attend(query: Tensor, key: Tensor, value: Tensor, step: Step) -> Tensor:
    """Heads-first query, key and value in; (batch, queries, heads * head_dim) out."""
    if step.visibility is not None and key.shape[2] != step.visibility.keys:
        # A static cache also returns the room that it has not filled yet.
        key, value = key[:, :, : step.visibility.keys], value[:, :, : step.visibility.keys]
    if step.attentions is None:
        mixed = BACKENDS[step.backend](query, key, value, step.visibility)
    else:  # from the very weights that are returned, so that attribution methods find their gradients
        step.attentions.append(attention_weights(query, key, step.visibility))
        mixed = weighted_values(step.attentions[-1], value)
    return mixed.transpose(1, 2).flatten(2)
