"""Names with one capital are pointers; names in capitals are fixed at compile time."""

from .availability import missing_triton

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise missing_triton() from error


@triton.jit
def silu_times(
    Gate: tl.tensor,
    Up: tl.tensor,
    Output: tl.tensor,  # backwards, the gradient of Up
    Gradient: tl.tensor,  # of the output; None forwards
    GateGradient: tl.tensor,
    row_strides: tl.tuple,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, inside = row * WIDTH + channel, channel < WIDTH
    gate = tl.load(Gate + row * row_strides[0] + channel, inside, 0).to(tl.float32)
    up = tl.load(Up + row * row_strides[1] + channel, inside, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if Gradient is None:
        tl.store(Output + place, gate * sigmoid * up, inside)
    else:
        gradient = tl.load(Gradient + place, inside, 0).to(tl.float32)
        tl.store(Output + place, gradient * gate * sigmoid, inside)
        tl.store(GateGradient + place, gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)


@triton.jit
def rotate_tokens(
    Heads: tl.tensor,
    Cos: tl.tensor,
    SignedSin: tl.tensor,
    Output: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    cos = tl.load(Cos + token * HEAD_DIM + channel, channel < HALF, 0)
    sin = tl.load(SignedSin + token * HEAD_DIM + (0 if BACKWARDS else HALF) + channel, channel < HALF, 0)
    place, inside = (token * HEADS + head) * HEAD_DIM + channel, (head < HEADS) & (channel < HALF)
    first = tl.load(Heads + place, inside, 0).to(tl.float32)
    second = tl.load(Heads + place + HALF, inside, 0).to(tl.float32)
    tl.store(Output + place, first * cos - second * sin, inside)
    tl.store(Output + place + HALF, second * cos + first * sin, inside)
