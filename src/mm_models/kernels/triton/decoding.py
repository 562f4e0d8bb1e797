"""The fused decoding step's kernels as torch operators. Importing this needs Triton.

Activations are (rows, width). Their rows may lie apart, as the parts of a joined product do. No operator reads a value
on the host, so a CUDA graph can capture all of them.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from .attention_kernels import merge_splits
from .attention_launch import choose_splits, choose_tiling, describe, tile_width
from .availability import FUSED
from .decoding_kernels import attend_pages, norm_vectors, rotate_heads

MAX_SPLITS = 16


@torch.library.custom_op("mm_models::add_and_norm", mutates_args=["hidden"])
def add_and_norm(
    hidden: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    """Adds `branch` to `hidden`, and normalises each run of as many values as the weight's last dimension has."""
    output = hidden.new_empty(hidden.shape)
    launch_norm(hidden, branch, weight, bias, output, eps, CENTRED=centred, ACCUMULATES=False)
    return output


@torch.library.custom_op("mm_models::norm_and_add", mutates_args=["hidden"])
def norm_and_add(hidden: Tensor, branch: Tensor, weight: Tensor, eps: float) -> None:
    """Adds the RMSNorm of `branch` to a contiguous `hidden`."""
    launch_norm(branch, None, weight, None, hidden, eps, CENTRED=False, ACCUMULATES=True)


def launch_norm(
    hidden: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, output: Tensor, eps: float, **kind: bool
) -> None:
    width = weight.shape[-1]
    block = next_power_of_2(width)
    norm_vectors[(len(hidden), hidden.shape[1] // width)](
        *(hidden, None if branch is None else branch.contiguous(), weight, bias, output, hidden.stride(0), eps),
        WIDTH=width,
        BLOCK=block,
        WEIGHT_ROWS=weight.numel() // width,
        **kind,
        num_warps=min(max(block // 256, 1), 8),
        **FUSED,
    )


@torch.library.custom_op("mm_models::rotate_and_store", mutates_args=["query", "keys", "values"])
def rotate_and_store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    signed_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    lengths: Tensor,
) -> None:
    """Rotates `query` in place, and stores the rotated `key` and the `value` as each row's last token."""
    _, key_heads, page_size, head_dim = keys.shape
    group = query.shape[1] // key.shape[1]
    rotate_heads[(len(query), key_heads)](
        *(query, key, value, (query.stride(0), key.stride(0), value.stride(0)), cos, signed_sin),
        *(keys, values, pages, lengths, pages.shape[1]),
        GROUP=group,
        GROUP_BLOCK=next_power_of_2(group),
        HEAD_DIM=head_dim,
        BLOCK=next_power_of_2(head_dim // 2),
        PAGE_SIZE=page_size,
        num_warps=1,
        **FUSED,
    )


@torch.library.custom_op("mm_models::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, lengths: Tensor, visible: Tensor | None
) -> Tensor:
    """Each row attends to the first `lengths` tokens of its `pages`. One that sees nothing yields zeros."""
    _, key_heads, page_size, head_dim = keys.shape
    rows, heads = len(query), query.shape[1] // head_dim
    gpu = describe(query.device)
    tiling = choose_tiling(query.dtype, head_dim, True, gpu)
    splits = min(choose_splits(rows * key_heads, cdiv(pages.shape[1] * page_size, tiling.keys), gpu), MAX_SPLITS)
    parts = output = query.new_empty(query.shape)
    log_totals = None
    if splits > 1:
        parts = query.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
        log_totals = parts.new_empty(rows, heads, splits)
    attend_pages[(rows, key_heads, splits)](
        *(query, query.stride(0), keys, values, pages, lengths, visible, parts, log_totals, pages.shape[1]),
        GROUP=heads // key_heads,
        ROWS=tile_width(heads // key_heads),
        KEYS=tiling.keys,
        HEAD_DIM=head_dim,
        WIDTH=tile_width(head_dim),
        PAGE_SIZE=page_size,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **FUSED,
    )
    if splits > 1:
        sizes = {"HEAD_DIM": head_dim, "WIDTH": tile_width(head_dim), "SPLITS": MAX_SPLITS}
        merge_splits[(rows * heads,)](parts, log_totals, output, splits, **sizes, **FUSED)
    return output
