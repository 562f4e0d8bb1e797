"""How attention is cut into programs. It follows from shapes and the device alone, so nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch

# With up to this many rows for a key head, there are too few tiles to fill a GPU, so the keys are split instead.
MOST_DECODING_ROWS = 64
MOST_SPLITS = 64
PROGRAMS_PER_PROCESSOR = 4
SMALLEST_PRODUCT = 16  # tl.dot takes no shorter side


class Gpu(NamedTuple):
    processors: int
    shared_memory: int  # bytes in each processor


H100 = Gpu(processors=132, shared_memory=228 * 1024)
SMALL_SHARED_MEMORY = 128 * 1024  # workstations' GPUs have 100 KiB; an A100 has 164


class Tiling(NamedTuple):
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


def choose_tiling(dtype: torch.dtype, head_dim: int, decoding: bool, gpu: Gpu) -> Tiling:
    """Large tiles, up to where the compiler starts to spill registers."""
    if dtype == torch.float32:
        # Exact float32 products do not run on tensor cores. Their operands pass through registers, so tiles are small.
        return Tiling(16, 32, warps=8, stages=3) if decoding else Tiling(32, 16, warps=4, stages=2)
    if decoding:
        return Tiling(16, 64, warps=4, stages=3)
    roomy = head_dim <= 64 or gpu.shared_memory > SMALL_SHARED_MEMORY
    return Tiling(128, 64 if roomy else 32, warps=8, stages=3)


def choose_splits(programs: int, key_blocks: int, gpu: Gpu) -> int:
    """Into how many parts to split the keys of each of `programs`, so that every processor has work."""
    return max(1, min(PROGRAMS_PER_PROCESSOR * gpu.processors // programs, key_blocks, MOST_SPLITS))


def cut_head(head_dim: int) -> tuple[int, int]:
    """Widths of the body and the tail of a head. Tiles are powers of two, and 64 + 16 is less work than 128."""
    whole = tile_width(head_dim)
    body, tail = whole // 2, tile_width(head_dim - whole // 2)
    return (body, tail) if body + tail < whole else (whole, 0)


def tile_width(channels: int) -> int:
    return max(SMALLEST_PRODUCT, 1 << (channels - 1).bit_length())
