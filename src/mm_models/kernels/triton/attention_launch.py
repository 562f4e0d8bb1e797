"""Cuts attention into programs and starts them. Shapes and the device decide, so it never waits and never tunes."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .attention_kernels import attend_tile, list_key_blocks, merge_splits
from .availability import FUSED

VECTOR_BYTES = 16  # the widest load of one thread
# With up to this many rows for a key head, there are too few tiles to fill a GPU, so the keys are split instead.
MAX_DECODING_ROWS = 64
MAX_SPLITS = 64
PROGRAMS_PER_PROCESSOR = 4
SMALLEST_PRODUCT = 16  # tl.dot takes no shorter side


class Gpu(NamedTuple):
    processors: int
    shared_memory: int  # bytes in each processor


H100 = Gpu(processors=132, shared_memory=228 * 1024)
SMALL_SHARED_MEMORY = 128 * 1024  # workstations' GPUs have 100 KiB; an A100 has 164


class TileSizes(NamedTuple):
    rows: int  # a row is one query in one head
    keys: int
    warps: int
    stages: int  # depth of the pipeline that loads keys and values


@cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return H100  # the interpreter takes the same paths
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)


def choose_tiling(dtype: torch.dtype, head_dim: int, decoding: bool, gpu: Gpu) -> TileSizes:
    """Large tiles, up to where the compiler starts to spill registers."""
    if dtype == torch.float32:
        # Exact float32 products do not run on tensor cores. Their operands pass through registers, so tiles are small.
        return TileSizes(16, 32, warps=8, stages=3) if decoding else TileSizes(32, 16, warps=4, stages=2)
    if decoding:
        return TileSizes(16, 64, warps=4, stages=3)
    roomy = head_dim <= 64 or gpu.shared_memory > SMALL_SHARED_MEMORY
    return TileSizes(128, 64 if roomy else 32, warps=8, stages=3)


def choose_splits(programs: int, key_blocks: int, gpu: Gpu) -> int:
    """Into how many parts to split the keys of each of `programs`, so that every processor has work."""
    return max(1, min(PROGRAMS_PER_PROCESSOR * gpu.processors // programs, key_blocks, MAX_SPLITS))


def cut_head(head_dim: int) -> tuple[int, int]:
    """Widths of the body and the tail of a head. Tiles are powers of two, and 64 + 16 is less work than 128."""
    whole = tile_width(head_dim)
    body, tail = whole // 2, tile_width(head_dim - whole // 2)
    return (body, tail) if body + tail < whole else (whole, 0)


def tile_width(channels: int) -> int:
    return max(SMALLEST_PRODUCT, 1 << (channels - 1).bit_length())


def launch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start: Tensor | None,
    stop: Tensor | None,
    expiry: Tensor | None,
    output: Tensor,
) -> None:
    """Fill `output`, whose memory runs (batch, queries, heads, head_dim)."""
    batch, heads, queries, head_dim = query.shape
    key_heads, keys = key.shape[1:3]
    group, gpu = heads // key_heads, describe(query.device)
    decoding = queries * group <= MAX_DECODING_ROWS
    tiling = choose_tiling(query.dtype, head_dim, decoding, gpu)
    tiles, key_blocks = math.ceil(queries * group / tiling.rows), math.ceil(keys / tiling.keys)
    programs = batch * key_heads * tiles
    sizes = {"queries": queries, "keys": keys, "GROUP": group, "ROWS": tiling.rows, "KEYS": tiling.keys}
    vectors = [None if vector is None else vector.contiguous() for vector in (start, stop, expiry)]

    lists = None
    if start is not None and not decoding:
        lists = query.new_empty(batch * tiles, 2 + key_blocks, dtype=torch.int32)
        list_key_blocks[(batch * tiles,)](*vectors, lists, **sizes, num_warps=8, **FUSED)

    splits = choose_splits(programs, key_blocks, gpu) if decoding else 1
    parts, log_totals = output, None
    if splits > 1:
        parts = query.new_empty(batch, queries, heads, splits, head_dim, dtype=torch.float32)
        log_totals = parts.new_empty(batch, queries, heads, splits)

    body, tail = cut_head(head_dim)
    attend_tile[(programs, splits)](
        *(query, key, value, query.stride(), key.stride(), value.stride()),
        *(*vectors, lists, parts, log_totals, key_heads),
        **sizes,
        HEAD_DIM=head_dim,
        BODY=body,
        TAIL=tail,
        ALIGNMENT=common_alignment(query, key, value),
        DECODING=decoding,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **FUSED,
    )
    if splits > 1:
        merge_splits[(batch * queries * heads,)](
            parts,
            log_totals,
            output,
            splits,
            HEAD_DIM=head_dim,
            WIDTH=tile_width(head_dim),
            SPLITS=MAX_SPLITS,
            **FUSED,
        )


def common_alignment(*tensors: Tensor) -> int:
    """A number of elements that divides every step from one row to another."""
    steps = [step for part in tensors for size, step in zip(part.shape[:3], part.stride()[:3], strict=True) if size > 1]
    return math.gcd(VECTOR_BYTES // tensors[0].itemsize, *steps)
