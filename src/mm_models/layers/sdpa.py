"""Attention through torch's fused kernels, without a mask wherever the visibility allows."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .visibility import Visibility

Plan = Callable[[Tensor, Tensor, Tensor], Tensor]
Run = tuple[int, int, int, int, int]  # row, first query, end of the queries, first key, end of the keys

# A call for each run beats one masked call if the runs are few and not single queries, or else if they are long.
FEW_RUNS, SHORTEST_MEAN_RUN, LONG_RUN = 32, 4, 256


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    if visibility is None:
        return fused(query, key, value)
    return visibility.derived(choose_plan)(query, key, value)


def planless_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    """Always with a mask. It reads no values, so it can be compiled and recorded."""
    if visibility is None:
        return fused(query, key, value)
    mask = visibility.dense()[:, None]
    if torch.compiler.is_compiling() and query.is_cpu and query.shape[2] == 1:
        return one_query_sums(query, key, value, mask)
    return guarded(query, key, value, mask)


def one_query_sums(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """As sums, which the compiler turns into loops that read the cache faster than the CPU's fused kernel does."""
    grouped = query.float().unflatten(1, (key.shape[1], -1))  # (batch, key heads, group, 1, head_dim)
    scores = (grouped * key[:, :, None]).sum(-1) * query.shape[-1] ** -0.5
    weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
    return (weights[..., None] * value[:, :, None]).sum(-2).view_as(query).to(query.dtype)


def choose_plan(visibility: Visibility) -> Plan:
    """The cheapest way to compute exactly this visibility. It reads values, so it waits for the device."""
    # Spans become slices, where a negative edge would count from the end.
    start, stop = visibility.start.clamp(0, visibility.keys), visibility.stop.clamp(0, visibility.keys)
    if (visibility.expiry >= visibility.queries).all():
        first, last = int(start[0, 0]), int(stop[0, 0])
        if ((start == first) & (stop == last)).all() and first < last:
            return lambda query, key, value: fused(query, key[:, :, first:last], value[:, :, first:last])
        diagonal = torch.arange(1, visibility.queries + 1, device=stop.device)
        if visibility.queries == visibility.keys and ((start == 0) & (stop == diagonal)).all():
            return partial(fused, causal=True)
        opens_run = F.pad((start.diff() != 0) | (stop.diff() != 0), (1, 0), value=True)
        # If every run were blind, the inputs would get no gradients at all, not zeros.
        runs = int(opens_run.sum())
        if start.numel() >= runs * (SHORTEST_MEAN_RUN if runs <= FEW_RUNS else LONG_RUN) and (start < stop).any():
            return partial(run_by_run, runs=list_runs(start, stop, opens_run))
    return masked_plan(visibility)


def masked_plan(visibility: Visibility) -> Plan:
    mask = visibility.dense()[:, None]  # (batch, 1, queries, keys)
    if (mask == mask[:, :, :1]).all():
        mask = mask[:, :, :1].clone()
    return partial(fused if mask.any(-1).all() else guarded, mask=mask)


def guarded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Some kernels give NaN for a query with no key. Let it see all, then erase the result."""
    blind = ~mask.any(-1, keepdim=True)
    return fused(query, key, value, mask | blind).masked_fill(blind, 0)


def list_runs(start: Tensor, stop: Tensor, opens_run: Tensor) -> list[Run]:
    """Stretches of consecutive queries that see the same keys."""
    rows, firsts = opens_run.nonzero().T.tolist()
    ends = [following or start.shape[1] for following in [*firsts[1:], 0]]
    starts, stops = start[opens_run].tolist(), stop[opens_run].tolist()
    return list(zip(rows, firsts, ends, starts, stops, strict=True))


def run_by_run(query: Tensor, key: Tensor, value: Tensor, runs: list[Run]) -> Tensor:
    outputs = []
    for row, first, end, start, stop in runs:
        queries, seen = query[row, None, :, first:end], (row, None, slice(None), slice(start, stop))
        outputs.append(fused(queries, key[seen], value[seen]) if start < stop else torch.zeros_like(queries))
    joined = torch.cat([output[0].transpose(0, 1) for output in outputs])  # (batch * queries, heads, head_dim)
    return joined.unflatten(0, (len(query), -1)).transpose(1, 2)


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    batch, heads, queries, head_dim = query.shape
    groups = heads // key.shape[1]
    if groups > 1 and queries == 1 and not causal:
        # Heads that share keys become the queries of one head, so the cache is read once.
        grouped = query.reshape(batch, -1, groups, head_dim)
        return F.scaled_dot_product_attention(grouped, key, value, mask).reshape(query.shape)
    if groups > 1 and mask is not None and not query.is_cpu:
        # With grouped heads and a mask, GPUs fall back to the kernel that stores every score.
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=groups > 1)
