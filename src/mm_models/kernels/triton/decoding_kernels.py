"""The kernels of the fused decoding step. Each row is one sequence's new token.

Names with one capital are pointers; names in capitals are fixed at compile time. The cache of a layer is
(pages, key heads, PAGE_SIZE, HEAD_DIM), and `Pages` (rows, max_pages) lists each row's.
"""

import triton
import triton.language as tl

from .attention_kernels import LOG2_E, NO_PEAK, add_product, load_channels, steps, store_channels


@triton.jit
def norm_vectors(
    Hidden: tl.tensor,
    Branch: tl.tensor,
    Weight: tl.tensor,
    Bias: tl.tensor,
    Output: tl.tensor,
    row_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    CENTRED: tl.constexpr,
    ACCUMULATES: tl.constexpr,
) -> None:
    """Adds the branch, if any, to the hidden state in place. Normalises one run of WIDTH values of a row."""
    row, vector, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    inside = channel < WIDTH
    Hidden += row * row_stride + vector * WIDTH + channel
    place = (row * tl.num_programs(1) + vector) * WIDTH + channel
    hidden = tl.load(Hidden, inside, 0)
    if Branch is not None:
        hidden = (hidden.to(tl.float32) + tl.load(Branch + place, inside, 0).to(tl.float32)).to(hidden.dtype)
        tl.debug_barrier()  # threads that hold the same element must all read it before one writes it
        tl.store(Hidden, hidden, inside)
    precise = hidden.to(tl.float32)
    if CENTRED:
        precise = tl.where(inside, precise - tl.sum(precise) / WIDTH, 0)
    normed = precise * tl.rsqrt(tl.sum(precise * precise) / WIDTH + eps)
    own = vector % WEIGHT_ROWS * WIDTH + channel
    output = normed.to(hidden.dtype).to(tl.float32) * tl.load(Weight + own, inside, 0).to(tl.float32)
    if Bias is not None:
        output += tl.load(Bias + own, inside, 0).to(tl.float32)
    if ACCUMULATES:
        output = output.to(hidden.dtype).to(tl.float32) + tl.load(Output + place, inside, 0).to(tl.float32)
        tl.debug_barrier()
    tl.store(Output + place, output, inside)


@triton.jit
def rotate_heads(
    Query: tl.tensor,
    Key: tl.tensor,
    Value: tl.tensor,
    row_strides: tl.tuple,
    Cos: tl.tensor,
    SignedSin: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Pages: tl.tensor,
    Lengths: tl.tensor,
    max_pages: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """For one key head: rotates its queries in place, and writes its key and value as the row's last token."""
    row, key_head = tl.program_id(0), tl.program_id(1)
    channel, member = tl.arange(0, BLOCK)[None, :], tl.arange(0, GROUP_BLOCK)[:, None]
    inside = channel < HEAD_DIM // 2
    sin = tl.load(SignedSin + row * HEAD_DIM + HEAD_DIM // 2 + channel, inside, 0)
    cos = tl.load(Cos + row * HEAD_DIM + channel, inside, 0)

    Query += row * row_strides[0] + (key_head * GROUP + member) * HEAD_DIM + channel
    write_rotated(Query, Query, cos, sin, inside & (member < GROUP), HEAD_DIM // 2)

    token = tl.load(Lengths + row) - 1
    page = tl.load(Pages + row * max_pages + token // PAGE_SIZE)
    place = ((page * tl.num_programs(1) + key_head) * PAGE_SIZE + token % PAGE_SIZE) * HEAD_DIM + channel
    own = key_head * HEAD_DIM + channel
    write_rotated(Key + row * row_strides[1] + own, Keys + place, cos, sin, inside, HEAD_DIM // 2)
    for half in tl.static_range(2):
        value = tl.load(Value + row * row_strides[2] + own + half * (HEAD_DIM // 2), inside, 0)
        tl.store(Values + place + half * (HEAD_DIM // 2), value, inside)


@triton.jit
def write_rotated(
    Source: tl.tensor, Target: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> None:
    first = tl.load(Source, inside, 0).to(tl.float32)
    second = tl.load(Source + HALF, inside, 0).to(tl.float32)
    tl.debug_barrier()  # as in norm_vectors
    tl.store(Target, first * cos - second * sin, inside)
    tl.store(Target + HALF, second * cos + first * sin, inside)


@triton.jit
def attend_pages(
    Query: tl.tensor,
    row_stride: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Pages: tl.tensor,
    Lengths: tl.tensor,
    Visible: tl.tensor,  # (rows, max_pages * PAGE_SIZE), or None
    Output: tl.tensor,  # (rows, heads, splits, HEAD_DIM)
    LogTotals: tl.tensor,  # (rows, heads, splits), or None if there is one split
    max_pages: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """An online softmax of the heads that share a key head, over one split of one row's own keys."""
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    member = tl.arange(0, ROWS)
    head = key_head * GROUP + member
    query = load_channels(Query + row * row_stride + head * HEAD_DIM, 1, member < GROUP, 0, WIDTH, HEAD_DIM)
    length = tl.load(Lengths + row).to(tl.int32)
    share = tl.cdiv(tl.cdiv(length, KEYS), splits) * KEYS
    scale = LOG2_E * HEAD_DIM**-0.5

    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in steps(split * share, tl.minimum(length, (split + 1) * share), KEYS):
        token = first + tl.arange(0, KEYS)
        seen = token < length
        if Visible is not None:
            seen &= tl.load(Visible + row * max_pages * PAGE_SIZE + token, seen, 0) != 0
        page = tl.load(Pages + row * max_pages + token // PAGE_SIZE, seen, 0)
        place = ((page * key_heads + key_head) * PAGE_SIZE + token % PAGE_SIZE) * HEAD_DIM
        keys = load_channels(Keys + place, 1, seen, 0, WIDTH, HEAD_DIM).to(query.dtype)
        values = load_channels(Values + place, 1, seen, 0, WIDTH, HEAD_DIM).to(query.dtype)
        scores = tl.where(seen[None, :], add_product(None, query, keys.T) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        mixed = add_product(mixed * decay[:, None], weights, values)

    total = tl.where(total == 0, 1, total)  # a split that saw nothing keeps its zeros
    part = (row * key_heads * GROUP + head) * splits + split
    store_channels(Output + part * HEAD_DIM, mixed / total[:, None], member < GROUP, 0, HEAD_DIM)
    if LogTotals is not None:
        tl.store(LogTotals + part, peak + tl.log2(total), member < GROUP)
