"""Attention with an online softmax, in Triton.

A row is one query in one head. The rows of a key head run query by query, so the heads of a group share a tile, and
with it every load of keys and values. Names with one capital are pointers; names in capitals are fixed at compile time.
"""

from collections.abc import Iterator

from .availability import missing_triton

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise missing_triton() from error

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
# The peak of a row that has seen nothing yet. Being finite, it spares the softmax (-inf) - (-inf).
NO_PEAK = tl.constexpr(-1e30)
BLOCKS_AT_ONCE = tl.constexpr(32)


def interpreted_range(first: tl.tensor, end: tl.tensor, step: tl.tensor = 1) -> Iterator[tl.tensor]:
    """Under NumPy 2.4, Triton 3.6 cannot interpret a range with run-time bounds. A GPU pipelines no `while` loop."""
    while first < end:
        yield first
        first = first + step


steps = interpreted_range if INTERPRETED else tl.range


@triton.jit(do_not_specialize=["queries", "keys"])
def list_key_blocks(
    Start: tl.tensor,
    Stop: tl.tensor,
    Expiry: tl.tensor,
    Lists: tl.tensor,  # (batch * tiles, 2 + key blocks)
    queries: tl.tensor,
    keys: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """List the key blocks that one tile of rows must visit, for all heads at once.

    A list holds two counts, then the blocks that every row sees whole, and from its end those that need a mask.
    """
    program = tl.program_id(0).to(tl.int64)
    tiles, length = tl.cdiv(queries * GROUP, ROWS), 2 + tl.cdiv(keys, KEYS)
    batch, tile = program // tiles, tl.program_id(0) % tiles
    List = Lists + program * length
    query = tl.minimum((tile * ROWS + tl.arange(0, ROWS)) // GROUP, queries - 1)
    start, stop = load_spans(Start, Stop, batch * queries + query, keys)

    whole_count, masked_count = 0, 0
    for first_block in steps(tl.min(start) // KEYS, tl.cdiv(tl.max(stop), KEYS), BLOCKS_AT_ONCE):
        block = first_block + tl.arange(0, BLOCKS_AT_ONCE)
        first, end = block * KEYS, (block + 1) * KEYS
        expiry = load_expiry(Expiry + batch * keys, first[:, None] + tl.arange(0, KEYS), queries, keys)
        reaches = (start[:, None] < end) & (first < stop[:, None]) & (query[:, None] < tl.max(expiry, 1))
        whole = (tl.max(start) <= first) & (end <= tl.min(stop)) & (tl.max(query) < tl.min(expiry, 1))
        masked = (tl.max(reaches.to(tl.int32), 0) > 0) & ~whole
        tl.store(List + 1 + whole_count + tl.cumsum(whole.to(tl.int32), 0), block, whole)
        tl.store(List + length - masked_count - tl.cumsum(masked.to(tl.int32), 0), block, masked)
        whole_count += tl.sum(whole.to(tl.int32))
        masked_count += tl.sum(masked.to(tl.int32))
    tl.store(List, whole_count)
    tl.store(List + 1, masked_count)


@triton.jit(do_not_specialize=["queries", "keys"])
def attend_tile(
    Query: tl.tensor,
    Key: tl.tensor,
    Value: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    Start: tl.tensor,  # with Stop and Expiry, None if every query sees every key
    Stop: tl.tensor,
    Expiry: tl.tensor,
    Lists: tl.tensor,  # None without those three, and when decoding
    Output: tl.tensor,  # (batch, queries, heads, splits, head_dim)
    LogTotals: tl.tensor,  # (batch, queries, heads, splits); None for one split
    key_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    DECODING: tl.constexpr,
) -> None:
    """Attend from one tile of rows to one split of the keys."""
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tiles = tl.cdiv(queries * GROUP, ROWS)
    tile = tiles - 1 - program % tiles  # late queries tend to see the most, so they start first
    key_head, batch = program // tiles % key_heads, (program // tiles // key_heads).to(tl.int64)
    row = tile * ROWS + tl.arange(0, ROWS)
    # Rows past the end repeat the last query, and are not stored.
    query, head = tl.minimum(row // GROUP, queries - 1), key_head * GROUP + row % GROUP

    if Start is None:
        start, stop = tl.zeros_like(query), tl.zeros_like(query) + keys
    else:
        start, stop = load_spans(Start, Stop, batch * queries + query, keys)
        Expiry += batch * keys
    first_query, first_key, end_key = tl.min(query), tl.min(start), tl.max(stop)

    Queries = locate(Query, query_strides, batch, head, query, ALIGNMENT)
    query_body, query_tail = load_heads(Queries, query_strides[3], None, HEAD_DIM, BODY, TAIL)
    scale: tl.constexpr = LOG2_E * HEAD_DIM**-0.5
    peak, total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
    body, tail = tl.zeros(query_body.shape, tl.float32), tl.zeros(query_tail.shape, tl.float32)

    # One pass over the blocks that need no mask, then one over the rest. Decoding is bound by memory, and masks all.
    for MASKED in tl.static_range(1 if DECODING else 0, 2):
        if DECODING:
            first, end = first_key // KEYS + split, tl.cdiv(end_key, KEYS)
        elif Lists is None:
            first, end = (keys // KEYS, tl.cdiv(keys, KEYS)) if MASKED else (0, keys // KEYS)
        else:
            length = 2 + tl.cdiv(keys, KEYS)
            List = Lists + (batch * tiles + tile) * length
            first, end = (length - tl.load(List + 1), length) if MASKED else (2, 2 + tl.load(List))
            # Read a step ahead: if the keys' address waits for a load, Triton gives their pipeline a stage less.
            upcoming = tl.load(List + first, first < end, 0)

        for index in steps(first, end, splits if DECODING else 1):
            block = index
            if Lists is not None:
                block, upcoming = upcoming, tl.load(List + index + 1, index + 1 < end, 0)
            key = block * KEYS + tl.arange(0, KEYS)
            wanted = None
            if MASKED:
                wanted = (first_key <= key) & (key < end_key)
                seen = (start[:, None] <= key) & (key < stop[:, None])
                if Expiry is not None:
                    expiry = load_expiry(Expiry, key, queries, keys)
                    seen &= query[:, None] < expiry
                    if DECODING:  # with no list, this is what saves reading padding and expired keys
                        wanted &= first_query < expiry
            Keys = locate(Key, key_strides, batch, key_head, key, ALIGNMENT)
            Values = locate(Value, value_strides, batch, key_head, key, ALIGNMENT)
            key_body, key_tail = load_heads(Keys, key_strides[3], wanted, HEAD_DIM, BODY, TAIL)
            value_body, value_tail = load_heads(Values, value_strides[3], wanted, HEAD_DIM, BODY, TAIL)

            scores = add_product(None, query_body, key_body.T)
            if TAIL:
                scores = add_product(scores, query_tail, key_tail.T)
            if MASKED:
                scores = tl.where(seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            body = add_product(body * decay[:, None], weights, value_body)
            if TAIL:
                tail = add_product(tail * decay[:, None], weights, value_tail)

    total = tl.where(total == 0, 1, total)  # a row that saw nothing keeps its zeros
    place = ((batch * queries + query) * key_heads * GROUP + head) * splits + split
    stored = row < queries * GROUP
    store_channels(Output + place * HEAD_DIM, body / total[:, None], stored, 0, HEAD_DIM)
    if TAIL:
        store_channels(Output + place * HEAD_DIM, tail / total[:, None], stored, BODY, HEAD_DIM)
    if LogTotals is not None:
        tl.store(LogTotals + place, peak + tl.log2(total), stored)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    Parts: tl.tensor,  # (rows, splits, head_dim)
    LogTotals: tl.tensor,  # (rows, splits)
    Output: tl.tensor,  # (rows, head_dim)
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average one row's results over the splits, each weighted by its share of the softmax's denominator."""
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    place = row * splits + split
    log_totals = tl.load(LogTotals + place, split < splits, -float("inf"))
    parts = load_channels(Parts + place * HEAD_DIM, 1, split < splits, 0, WIDTH, HEAD_DIM)
    shares = tl.exp2(log_totals - tl.max(log_totals))
    tl.store(Output + row * HEAD_DIM + channel, tl.sum(parts * shares[:, None], 0) / tl.sum(shares), channel < HEAD_DIM)


@triton.jit
def load_spans(Start: tl.tensor, Stop: tl.tensor, index: tl.tensor, keys: tl.tensor) -> tl.tuple:
    """Spans cut to the keys that exist. An empty one becomes (keys, 0), which widens no tile's range."""
    start, stop = tl.maximum(tl.load(Start + index), 0), tl.minimum(tl.load(Stop + index), keys)
    return tl.where(start < stop, start, keys).to(tl.int32), tl.where(start < stop, stop, 0).to(tl.int32)


@triton.jit
def load_expiry(Expiry: tl.tensor, key: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(Expiry + key, key < keys, 0), 0), queries).to(tl.int32)


@triton.jit
def locate(
    Base: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, token: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    # Triton notes only strides that are multiples of 16, and would load heads of 72 one channel at a time.
    # Rounding changes no stride that is used, and shows it the alignment.
    batch_step, head_step, token_step = strides[0] // ALIGNMENT, strides[1] // ALIGNMENT, strides[2] // ALIGNMENT
    return Base + (batch * batch_step + head.to(tl.int64) * head_step + token.to(tl.int64) * token_step) * ALIGNMENT


@triton.jit
def load_heads(
    Heads: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """The body and the tail of each head. Where there is no tail, the body stands in for it and goes unused."""
    body = load_channels(Heads, stride, wanted, 0, BODY, HEAD_DIM)
    return body, load_channels(Heads, stride, wanted, BODY, TAIL, HEAD_DIM) if TAIL else body


@triton.jit
def load_channels(
    Heads: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    channel = FIRST + tl.arange(0, WIDTH)[None, :]
    mask = channel < HEAD_DIM
    if wanted is not None:
        mask = mask & wanted[:, None]
    return tl.load(Heads[:, None] + channel.to(tl.int64) * stride, mask, 0.0)


@triton.jit
def store_channels(
    Heads: tl.tensor, values: tl.tensor, stored: tl.tensor, FIRST: tl.constexpr, HEAD_DIM: tl.constexpr
) -> None:
    channel = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.store(Heads[:, None] + channel, values, stored[:, None] & (channel < HEAD_DIM))


@triton.jit
def add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """sums + left @ right, with operands in the precision of `right`, and never in TF32."""
    left = left.to(right.dtype)
    if INTERPRETED:  # the interpreter multiplies bfloat16's bits as if they were integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")
