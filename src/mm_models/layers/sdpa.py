"""Attention through torch's fused kernels, without a mask wherever the visibility allows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .varlen import VarlenCall, has_flash, varlen_plan
from .visibility import Plan, Visibility

Run = tuple[int, int, int, int, int]  # row, first query, end of the queries, first key, end of the keys

# A call for each run beats one masked call if the runs are few and not single queries, or else if they are long.
FEW_RUNS, SHORTEST_MEAN_RUN, LONG_RUN = 32, 4, 256
FEW_QUERIES = 128  # up to here, repeating the mask takes less memory than repeating the keys and values
CUDNN_QUERIES = 4096
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    if visibility is None:
        return fused(query, key, value)
    if query.shape[2] == 1 and not query.is_cpu:  # choosing a plan would make each decoding step wait for the device
        return planless_attention(query, key, value, visibility)
    plan = visibility.derived(varlen_plan) if has_flash(query) else None
    return (plan or visibility.derived(choose_plan))(query, key, value)


def repeated_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility | None) -> Tensor:
    """For long runs whose shapes come many times. On a Hopper cuDNN is then worth its planning."""
    if visibility is None or not is_cudnn_faster(query) or (runs := visibility.derived(few_runs)) is None:
        return sdpa_attention(query, key, value, visibility)
    with sdpa_kernel(CUDNN_FIRST, set_priority=True):
        attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
        return run_by_run(query, key, value, runs, attend)


def is_cudnn_faster(query: Tensor) -> bool:
    is_hopper = has_flash(query) and torch.cuda.get_device_capability(query.device) >= (9, 0)
    return is_hopper and query.shape[2] >= CUDNN_QUERIES and torch.backends.cuda.cudnn_sdp_enabled()


def few_runs(visibility: Visibility) -> list[Run] | None:
    start, stop = visibility.start.clamp(0, visibility.keys), visibility.stop.clamp(0, visibility.keys)
    opens_run = opening_runs(start, stop)
    if (visibility.expiry < visibility.queries).any() or opens_run.sum() > FEW_RUNS:
        return None
    return list_runs(start, stop, opens_run)


def opening_runs(start: Tensor, stop: Tensor) -> Tensor:
    return F.pad((start.diff() != 0) | (stop.diff() != 0), (1, 0), value=True)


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
        opens_run = opening_runs(start, stop)
        # If every run were blind, the inputs would get no gradients at all, not zeros.
        runs = int(opens_run.sum())
        if start.numel() >= runs * (SHORTEST_MEAN_RUN if runs <= FEW_RUNS else LONG_RUN) and (start < stop).any():
            return partial(run_by_run, runs=list_runs(start, stop, opens_run), attend=fused)
    is_packed = len(start) == 1 and bool(start.any())  # a mask would be mostly empty
    return (is_packed and varlen_plan(visibility, one_by_one)) or masked_plan(visibility)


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


def one_by_one(query: Tensor, key: Tensor, value: Tensor, call: VarlenCall) -> Tensor:
    """In place of flash attention. Splitting, unlike slicing, needs only one gradient of the whole."""
    runs = zip(query.split(call.query_lengths), key.split(call.key_lengths), value.split(call.key_lengths), strict=True)
    outputs = []
    for run in runs:
        queries, keys = len(run[0]), len(run[1])
        parts = run[0].transpose(0, 1)[None], run[1].transpose(0, 1)[None], run[2].transpose(0, 1)[None]
        if not call.is_causal or queries == keys:
            output = fused(*parts, None, call.is_causal)
        else:
            output = fused(*parts, query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries))
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def list_runs(start: Tensor, stop: Tensor, opens_run: Tensor) -> list[Run]:
    """Stretches of consecutive queries that see the same keys."""
    rows, firsts = opens_run.nonzero().T.tolist()
    ends = [following or start.shape[1] for following in [*firsts[1:], 0]]
    starts, stops = start[opens_run].tolist(), stop[opens_run].tolist()
    return list(zip(rows, firsts, ends, starts, stops, strict=True))


def run_by_run(query: Tensor, key: Tensor, value: Tensor, runs: list[Run], attend: Plan) -> Tensor:
    outputs = []
    for row, first, end, start, stop in runs:
        queries = query[row, None, :, first:end]
        seen = (row, None, slice(None), slice(start, stop))
        outputs.append(attend(queries, key[seen], value[seen]) if start < stop else torch.zeros_like(queries))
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
