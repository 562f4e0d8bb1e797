"""Any visibility as at most two calls of variable-length flash attention, forwards and backwards, without a mask.

The queries are cut into runs. All of a run see the same keys, or each sees one key more than the one before.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..integrations.torch import flash_varlen
from ..kernels.transfers import upload
from .visibility import Plan, Visibility

BREAK, SAME, ONE_MORE = range(3)  # what a query sees, compared with the one before
MAX_KEY_COPIES = 16  # each run gets its own copy of its keys. If that takes more, a mask serves
MAX_HEAD_DIM = 128


class KeyRun(NamedTuple):
    queries: np.ndarray  # indices into the flattened batch
    keys: np.ndarray
    is_causal: bool


class VarlenCall(NamedTuple):
    queries: Tensor | None  # None: all of them, in order
    keys: Tensor | None
    query_edges: Tensor  # (runs + 1,)
    key_edges: Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    is_causal: bool


class RunKernel(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: VarlenCall) -> Tensor:
        """Each is (tokens, heads, head_dim), and holds the call's runs end to end."""


def flash(query: Tensor, key: Tensor, value: Tensor, call: VarlenCall) -> Tensor:
    longest = max(2, *call.query_lengths), max(call.key_lengths)  # 1 would take the kernel's shortcut for decoding
    return flash_varlen(query, key, value, call.query_edges, call.key_edges, *longest, call.is_causal)


def has_flash(query: Tensor) -> bool:
    kernels, head_dim = torch.backends.cuda, query.shape[-1]
    if not query.is_cuda or query.dtype not in (torch.float16, torch.bfloat16) or torch.version.hip:
        return False
    if head_dim % 8 or head_dim > MAX_HEAD_DIM or torch.compiler.is_compiling():
        return False
    is_allowed = kernels.is_flash_attention_available() and kernels.flash_sdp_enabled()
    return is_allowed and torch.cuda.get_device_capability(query.device) >= (8, 0)


def varlen_plan(visibility: Visibility, kernel: RunKernel = flash) -> Plan | None:
    """It waits for the device once."""
    batch, queries, keys = len(visibility.start), visibility.queries, visibility.keys
    vectors = torch.cat([visibility.start, visibility.stop, visibility.expiry], dim=1).cpu().numpy()
    runs, room = [], MAX_KEY_COPIES * batch * keys
    for row, own in enumerate(vectors):
        start, stop, expiry = np.split(own, [queries, 2 * queries])
        for run in runs_of(start.clip(0, keys), stop.clip(0, keys), expiry):
            runs.append(KeyRun(run.queries + row * queries, run.keys + row * keys, run.is_causal))
            if (room := room - len(run.keys)) < 0:
                return None
    if not runs:  # the inputs would get no gradients at all, not zeros
        return None
    kinds = [[run for run in runs if run.is_causal == is_causal] for is_causal in (True, False)]
    calls = [varlen_call(own, batch * queries, batch * keys, visibility.start.device) for own in kinds if own]
    return partial(attend_runs, calls=calls, kernel=kernel)


def runs_of(start: np.ndarray, stop: np.ndarray, expiry: np.ndarray) -> Iterator[KeyRun]:
    """Of one row. Queries that see nothing are in none."""
    query, growth = np.arange(len(start)), np.diff(stop, prepend=0)
    gains_key = (growth == 1) & (start < stop) & (query < np.append(0, expiry)[stop])
    link = np.where(gains_key, ONE_MORE, SAME)
    link[(np.diff(start, prepend=-1) != 0) | (growth < 0) | (growth > 1) | np.isin(query, expiry)] = BREAK
    before = np.append(BREAK, link[:-1])
    firsts = np.flatnonzero((link == BREAK) | ((link != before) & (before != BREAK)))
    for first, end in pairwise([*firsts, len(start)]):
        keys = start[first] + np.flatnonzero(first < expiry[start[first] : stop[end - 1]])
        is_causal = bool(end - first == 1 or link[end - 1] == ONE_MORE)
        if len(keys):  # a causal run's last query sees all of its keys, so its first may see none
            yield KeyRun(query[max(first, end - len(keys)) if is_causal else first : end], keys, is_causal)


def varlen_call(runs: list[KeyRun], all_queries: int, all_keys: int, device: torch.device) -> VarlenCall:
    def index(parts: list[np.ndarray], total: int) -> Tensor | None:
        joined = np.concatenate(parts)
        return None if np.array_equal(joined, np.arange(total)) else upload(joined, device)

    def edges(parts: list[np.ndarray]) -> Tensor:
        return upload(np.cumsum([0, *map(len, parts)]), device, torch.int32)

    queries, keys = [run.queries for run in runs], [run.keys for run in runs]
    lengths = list(map(len, queries)), list(map(len, keys))
    indices = index(queries, all_queries), index(keys, all_keys)
    return VarlenCall(*indices, edges(queries), edges(keys), *lengths, runs[0].is_causal)


def attend_runs(query: Tensor, key: Tensor, value: Tensor, calls: list[VarlenCall], kernel: RunKernel) -> Tensor:
    queries, keys, values = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    output = None
    for call in calls:
        mixed = kernel(chosen(queries, call.queries), chosen(keys, call.keys), chosen(values, call.keys), call)
        if call.queries is not None:
            mixed = (mixed.new_zeros(queries.shape) if output is None else output).index_copy_(0, call.queries, mixed)
        output = mixed
    assert output is not None
    return output.unflatten(0, (len(query), -1)).transpose(1, 2)


def chosen(tokens: Tensor, index: Tensor | None) -> Tensor:
    return tokens.contiguous() if index is None else tokens.index_select(0, index)
