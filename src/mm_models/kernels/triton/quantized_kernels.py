"""Products with weights of 8 or 4 bits, which are widened only in registers.

Names with one capital are pointers; names in capitals are fixed at compile time. A tile is (OUTS, INS).
"""

from .attention_kernels import add_product, steps
from .availability import missing_triton

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise missing_triton() from error

FP8_MAX = tl.constexpr(448.0)


@triton.jit(do_not_specialize=["rows"])
def multiply_quantized(
    Hidden: tl.tensor,  # (rows, INPUTS)
    Codes: tl.tensor,
    Scales: tl.tensor,
    Zeros: tl.tensor,
    Bias: tl.tensor,
    Output: tl.tensor,  # (splits, rows, OUTPUTS)
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    ROWS: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Sums over one split's SHARE of the inputs. The weights are on the left, which may come from registers."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTS + tl.arange(0, OUTS)
    stored = (row < rows)[None, :] & (output < OUTPUTS)[:, None]
    output = tl.minimum(output, OUTPUTS - 1)
    sums = tl.zeros([OUTS, ROWS], tl.float32)
    split = tl.program_id(2)
    for first in steps(split * SHARE, tl.minimum((split + 1) * SHARE, INPUTS), INS):
        first = tl.multiple_of(first, INS)
        column = first + tl.arange(0, INS)[None, :]
        hidden = tl.load(Hidden + row[:, None] * INPUTS + column, (row[:, None] < rows) & (column < INPUTS), 0)
        weights = load_codes(Codes, Zeros, output, first, INPUTS, KIND, GROUP, RUN, INS)
        if GROUP < INPUTS:
            weights *= for_each_column(Scales, output, first, INPUTS, GROUP, RUN, INS)
        sums = add_product(sums, weights, hidden.T)
    if GROUP >= INPUTS:
        sums *= tl.load(Scales + output).to(tl.float32)[:, None]
    if Bias is not None:
        sums += tl.where(split == 0, tl.load(Bias + output).to(tl.float32), 0)[:, None]
    tl.store(Output + (split * rows + row[None, :]) * OUTPUTS + output[:, None], sums, stored)


@triton.jit(do_not_specialize=["size"])
def add_splits(Parts: tl.tensor, Output: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(Parts + split * size + place, place < size, 0)
    tl.store(Output + place, total, place < size)


@triton.jit
def widen(
    Codes: tl.tensor,
    Scales: tl.tensor,
    Zeros: tl.tensor,
    Output: tl.tensor,  # (OUTPUTS, INPUTS)
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
) -> None:
    output, first = tl.program_id(0) * OUTS + tl.arange(0, OUTS), tl.program_id(1) * INS
    column = first + tl.arange(0, INS)[None, :]
    stored = (output < OUTPUTS)[:, None] & (column < INPUTS)
    output = tl.minimum(output, OUTPUTS - 1)
    weights = load_codes(Codes, Zeros, output, first, INPUTS, KIND, GROUP, RUN, INS).to(tl.float32)
    weights *= for_each_column(Scales, output, first, INPUTS, GROUP, RUN, INS)
    tl.store(Output + output[:, None].to(tl.int64) * INPUTS + column, weights, stored)


@triton.jit
def load_codes(
    Codes: tl.tensor,
    Zeros: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    INS: tl.constexpr,
) -> tl.tensor:
    """A tile of code - zero. A GPU converts integers slowly, and an Ampere has no FP8, so bits are moved instead."""
    PER_BYTE: tl.constexpr = 2 if KIND == "int4" else 1
    byte = first // PER_BYTE + tl.arange(0, INS // PER_BYTE)[None, :]
    Codes += output[:, None].to(tl.int64) * (INPUTS // PER_BYTE) + byte
    codes = tl.load(Codes) if INPUTS % INS == 0 else tl.load(Codes, byte < INPUTS // PER_BYTE, 0)
    if KIND == "int4":  # in the last bits of 2**23
        pairs = codes.to(tl.uint8, bitcast=True).to(tl.int32)
        codes = (tl.interleave(pairs & 15, pairs >> 4) | 0x4B000000).to(tl.float32, bitcast=True)
        codes -= 2.0**23 + (8 if Zeros is None else 0)
    elif KIND == "fp8":  # as a float16, whose exponent's bias is 8 higher
        codes = ((codes.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256
    if Zeros is not None:
        codes -= for_each_column(Zeros, output, first, INPUTS, GROUP, RUN, INS)
    return codes


@triton.jit
def for_each_column(
    Values: tl.tensor,  # (outputs, groups)
    output: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # columns that always share a group
    INS: tl.constexpr,
) -> tl.tensor:
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    if RUN == GROUP:
        group = first // GROUP + tl.arange(0, INS // RUN)[None, :]
    else:
        group = (first + RUN * tl.arange(0, INS // RUN)[None, :]) // GROUP
    Values += output[:, None] * GROUPS + group
    values = (tl.load(Values) if INPUTS % INS == 0 else tl.load(Values, group < GROUPS, 0)).to(tl.float32)
    return tl.broadcast_to(values[:, :, None], (output.shape[0], INS // RUN, RUN)).reshape(output.shape[0], INS)


@triton.jit
def round_rows(
    Hidden: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """To FP8, with a scale for each row."""
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    hidden = tl.load(Hidden + row * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(hidden)), 1e-12) / FP8_MAX
    tl.store(Scales + row, scale)
    tl.store(Codes + row * WIDTH + channel, hidden * (1 / scale), channel < WIDTH)
