"""Starts the attention kernels. It reads no tensor's values, so it never waits for the device."""

import math

import torch
from torch import Tensor

from .attention_kernels import attend_tile, list_key_blocks, merge_splits
from .attention_tiling import (
    MOST_DECODING_ROWS,
    MOST_SPLITS,
    choose_splits,
    choose_tiling,
    cut_head,
    describe,
    tile_width,
)

VECTOR_BYTES = 16  # the widest load of one thread
FUSED = {"enable_fp_fusion": True}  # multiply-adds; Triton 3.9 warns that its default will change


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
    decoding = queries * group <= MOST_DECODING_ROWS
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
            SPLITS=MOST_SPLITS,
            **FUSED,
        )


def common_alignment(*tensors: Tensor) -> int:
    """A number of elements that divides every step from one row to another."""
    steps = [step for part in tensors for size, step in zip(part.shape[:3], part.stride()[:3], strict=True) if size > 1]
    return math.gcd(VECTOR_BYTES // tensors[0].itemsize, *steps)
