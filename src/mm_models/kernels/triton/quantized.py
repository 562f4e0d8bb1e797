"""The kernels for quantised weights as torch operators. Codes, scales and zeros are a `QuantizedWeight`'s."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .availability import FUSED, operator_name

KINDS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "int4"}
MAX_ROWS = 128  # for more, widening the weight and a library's product are faster
MAX_SPLITS = 16
BLOCK = 256


class ProductTiles(NamedTuple):
    outputs: int
    inputs: int
    rows: int
    warps: int
    stages: int
    programs: int  # wanted for each processor. A narrow layer has too few tiles, so its inputs are split


def choose_tiles(rows: int, dtype: torch.dtype) -> ProductTiles:
    if dtype == torch.float32:  # exact products pass through registers
        return ProductTiles(32, 32, 16, warps=4, stages=2, programs=2)
    if rows <= 16:
        return ProductTiles(64, 256, 8 if rows <= 8 else 16, warps=4, stages=3, programs=3)
    return ProductTiles(64, 128, 32 if rows <= 32 else 64, warps=4, stages=3, programs=2)


@torch.library.custom_op(operator_name("quantized_product"), mutates_args=())
def quantized_product(
    hidden: Tensor, codes: Tensor, scales: Tensor, group_size: int, zeros: Tensor | None, bias: Tensor | None
) -> Tensor:
    """(rows, inputs) to (rows, outputs), for few rows."""
    from .attention_launch import describe
    from .quantized_kernels import add_splits, multiply_quantized

    (rows, inputs), outputs = hidden.shape, len(codes)
    tiles = choose_tiles(rows, hidden.dtype)
    grid = math.ceil(rows / tiles.rows), math.ceil(outputs / tiles.outputs)
    splits = max(tiles.programs * describe(hidden.device).processors // math.prod(grid), 1)
    share = math.ceil(inputs / min(splits, MAX_SPLITS) / tiles.inputs) * tiles.inputs
    splits = math.ceil(inputs / share)
    output = hidden.new_empty(rows, outputs)
    parts = output if splits == 1 else hidden.new_empty(splits, rows, outputs, dtype=torch.float32)
    with torch.cuda.device_of(hidden):
        multiply_quantized[(*grid, splits)](
            *(hidden.contiguous(), codes.view(torch.int8), scales, zeros, bias, parts, rows),
            **sizes_of(codes, group_size, tiles.outputs, tiles.inputs),
            ROWS=tiles.rows,
            SHARE=share,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=255,  # left to itself, the assembler spills a few to fit more programs
            **FUSED,
        )
        if splits > 1:
            add_splits[(math.ceil(output.numel() / BLOCK),)](parts, output, output.numel(), splits, BLOCK, **FUSED)
    return output


@torch.library.custom_op(operator_name("dequantize"), mutates_args=())
def dequantize(codes: Tensor, scales: Tensor, group_size: int, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    from .quantized_kernels import widen

    sizes = sizes_of(codes, group_size, 8, 512)
    weight = codes.new_empty(len(codes), sizes["INPUTS"], dtype=dtype)
    with torch.cuda.device_of(codes):
        widen[(-(-len(codes) // sizes["OUTS"]), -(-sizes["INPUTS"] // sizes["INS"]))](
            codes.view(torch.int8), scales, zeros, weight, **sizes, **FUSED
        )
    return weight


def sizes_of(codes: Tensor, group_size: int, tile_outputs: int, tile_inputs: int) -> dict[str, Any]:
    inputs = codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)
    run = tile_inputs if group_size >= inputs else math.gcd(group_size, tile_inputs)
    weight = {"OUTPUTS": len(codes), "INPUTS": inputs, "KIND": KINDS[codes.dtype], "GROUP": group_size}
    return weight | {"RUN": run, "OUTS": tile_outputs, "INS": tile_inputs}


@torch.library.custom_op(operator_name("round_to_fp8"), mutates_args=())
def round_to_fp8(hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Codes (rows, width), and their scales (rows, 1) in float32."""
    from .quantized_kernels import round_rows

    rows, width = hidden.shape
    codes, scales = (
        hidden.new_empty(rows, width, dtype=torch.float8_e4m3fn),
        hidden.new_empty(rows, 1, dtype=torch.float32),
    )
    block = 1 << (width - 1).bit_length()
    with torch.cuda.device_of(hidden):
        round_rows[(rows,)](
            hidden.contiguous(),
            codes,
            scales,
            WIDTH=width,
            BLOCK=block,
            num_warps=min(max(block // 1024, 1), 16),
            **FUSED,
        )
    return codes, scales
