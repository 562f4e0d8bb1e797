"""Attention through torch's fused kernels, without a mask wherever the visibility allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .visibility import Visibility

Plan = Callable[[Tensor, Tensor, Tensor], Tensor]
Run = tuple[int, int, int, int, int]  # row, first query, end of the queries, first key, end of the keys

# A call for each run beats one masked call if the runs are few and not single queries, or else if they are long.
FEW_RUNS, SHORTEST_MEAN_RUN, LONG_RUN = 32, 4, 256
FEW_QUERIES = 128  # up to here, repeating the mask takes less memory than repeating the keys and values


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    if visibility is None:
        return fused(query, key, value)
    if query.shape[2] == 1 and not query.is_cpu:  # choosing a plan would make each decoding step wait for the device
        return planless_attention(query, key, value, visibility)
    return visibility.derived(choose_plan)(query, key, value)


def planless_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    """Always with a mask. It reads no values, so a CUDA graph can capture it."""
    if visibility is None:
        return fused(query, key, value)
    return visibility.derived(guarded_plan)(query, key, value)


def choose_plan(visibility: Visibility) -> Plan:
    """The cheapest way to compute exactly this visibility. It reads values, so it waits for the device."""
    # Spans become slices, where a negative edge would count from the end.
    start, stop = visibility.start.clamp(0, visibility.keys), visibility.stop.clamp(0, visibility.keys)
    if (visibility.expiry >= visibility.queries).all():
        first, last = int(start[0, 0]), int(stop[0, 0])
        if ((start == first) & (stop == last)).all() and first < last:
            return lambda query, key, value: fused(query, key[:, :, first:last], value[:, :, first:last])
        diagonal = torch.arange(1, visibility.queries + 1, device=stop.device)
        past = visibility.keys - visibility.queries
        if 0 <= past < visibility.queries and ((start == 0) & (stop == past + diagonal)).all():
            return partial(causal_after_past, past=past) if past else partial(fused, causal=True)
        opens_sequence = start == diagonal - 1
        if visibility.queries == visibility.keys and len(start) == 1 and (stop == diagonal).all():
            firsts = opens_sequence[0].nonzero()[:, 0]
            if opens_sequence[0, 0] and (start == (start * opens_sequence).cummax(1).values).all():
                return partial(packed_causal, lengths=firsts.diff(append=diagonal[-1:]).tolist())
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
    return partial(fused, mask=mask) if mask.any(-1).all() else guarded(mask)


def guarded_plan(visibility: Visibility) -> Plan:
    return guarded(visibility.dense()[:, None])


def guarded(mask: Tensor) -> Plan:
    """Some kernels give NaN for a query with no key. Let it see all, then erase the result."""
    blind = ~mask.any(-1, keepdim=True)
    mask = mask | blind
    return lambda query, key, value: fused(query, key, value, mask).masked_fill(blind, 0)


def causal_after_past(query: Tensor, key: Tensor, value: Tensor, past: int) -> Tensor:
    """Blank queries for a short past cost less than a mask, which flash attention does not take."""
    return fused(F.pad(query, (0, 0, past, 0)), key, value, causal=True)[:, :, past:]


def packed_causal(query: Tensor, key: Tensor, value: Tensor, lengths: list[int]) -> Tensor:
    """Sequences that lie end to end in one row. Splitting, unlike slicing, needs only one gradient of the whole."""
    sequences = zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True)
    outputs = [fused(query, key, value, causal=True).transpose(1, 2) for query, key, value in sequences]
    return torch.cat(outputs, dim=1).transpose(1, 2)


def list_runs(start: Tensor, stop: Tensor, opens_run: Tensor) -> list[Run]:
    """Stretches of consecutive queries that see the same keys."""
    rows, firsts = opens_run.nonzero().T.tolist()
    ends = [following or start.shape[1] for following in [*firsts[1:], 0]]
    starts, stops = start[opens_run].tolist(), stop[opens_run].tolist()
    return list(zip(rows, firsts, ends, starts, stops, strict=True))


def run_by_run(query: Tensor, key: Tensor, value: Tensor, runs: list[Run]) -> Tensor:
    outputs = []
    for row, first, end, start, stop in runs:
        queries = query[row, None, :, first:end]
        seen = (row, None, slice(None), slice(start, stop))
        outputs.append(fused(queries, key[seen], value[seen]) if start < stop else torch.zeros_like(queries))
    joined = torch.cat([output[0].transpose(0, 1) for output in outputs])  # (batch * queries, heads, head_dim)
    return joined.unflatten(0, (len(query), -1)).transpose(1, 2)


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    batch, heads, queries, head_dim = query.shape
    groups = heads // key.shape[1]
    if groups > 1 and not causal and queries <= (1 if query.is_cpu else FEW_QUERIES):
        # Heads that share keys become the queries of one head, so the cache is read once and never copied.
        if mask is not None and mask.shape[2] > 1:
            mask = mask.repeat(1, 1, groups, 1)
        folded = query.reshape(batch, -1, groups * queries, head_dim)
        return torch_kernel(folded, key, value, mask, causal).reshape(query.shape)
    return torch_kernel(query, key, value, mask, causal)


def torch_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if query.is_cpu:
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=groups > 1)
    if groups > 1:
        # Grouped heads fall to the kernel that stores every score: with a mask, in float32, and on a T4 or V100.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    with without_cudnn():
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN plans anew for each shape and thread, and ours follow every text and picture. A caller can still insist."""
    kernels = torch.backends.cuda
    is_avoidable = kernels.cudnn_sdp_enabled() and kernels.mem_efficient_sdp_enabled()
    if is_avoidable:
        kernels.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if is_avoidable:  # the switch serves all threads, so only the one that turned it off turns it on
            kernels.enable_cudnn_sdp(True)
