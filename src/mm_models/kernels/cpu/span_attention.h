// Attention of many queries, as in a tower or a prefill, with an online softmax.
// Each lane is one query, so no sum runs across a vector.
#pragma once
#include "vectors.h"

constexpr int QUERIES = NARROW * LANES, KEYS = 16 * TALL;  // at a time
constexpr int BLOCKS_TOGETHER = 4;  // of queries, which use the same keys while they are cached

struct Strides {
    int64_t head, token;
};
struct SpanAttention {  // query q sees the keys from start[q] to stop[q]
    const float *query, *key, *value;
    const int64_t *start, *stop;
    float* output;  // (queries, heads, head_dim)
    int64_t queries, keys, heads, key_heads, head_dim;
    Strides query_strides, key_strides, value_strides;
    int64_t in_integers;
};

// results[r] = results[r] * kept + the sum over k of factors[r * row_step + k * step] * vectors[k]
template <int ROWS = TALL>
INLINE void add_tile(int64_t rows, const float* factors, int64_t row_step, int64_t step, const Floats* vectors,
                     int64_t depth, const Floats* kept, Floats* results) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return add_tile<ROWS - 1>(rows, factors, row_step, step, vectors, depth, kept, results);
    Floats sums[ROWS][NARROW] = {};
    for (int64_t k = 0; k < depth; k++, factors += step, vectors += NARROW)
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < NARROW; v++) sums[r][v] += vectors[v] * factors[r * row_step];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < NARROW; v++)
            results[r * NARROW + v] = kept ? results[r * NARROW + v] * kept[v] + sums[r][v] : sums[r][v];
}

// As they lie among the other heads', a head's keys and values would share a few sets of the cache.
struct KeyHead {
    float *keys, *values;  // (keys, head_dim)

    void read(const SpanAttention& op, int64_t head) {
        thread_local std::vector<char> memory;
        const int64_t width = op.head_dim;
        keys = room<float>(memory, 2 * op.keys * width), values = keys + op.keys * width;
        for (int64_t token = 0; token < op.keys; token++) {
            std::copy_n(op.key + head * op.key_strides.head + token * op.key_strides.token, width,
                        keys + token * width);
            std::copy_n(op.value + head * op.value_strides.head + token * op.value_strides.token, width,
                        values + token * width);
        }
    }
};

struct QueryBlock {
    Floats highest[NARROW], total[NARROW];
    Ints start[NARROW], stop[NARROW];
    int64_t first, count, earliest, latest, open_from, open_to;  // all of its queries see the open keys
    Floats *queries, *mixed;                                     // (head_dim, QUERIES)

    void begin(const SpanAttention& op, int64_t head, int64_t first_query, Floats* memory) {
        first = first_query, count = std::min<int64_t>(QUERIES, op.queries - first);
        queries = memory, mixed = memory + op.head_dim * NARROW;
        earliest = open_to = op.keys, latest = open_from = 0;
        const float scale = 1 / std::sqrt((float)op.head_dim);
        for (int q = 0; q < QUERIES; q++) {
            const int64_t token = first + std::min<int64_t>(q, count - 1), from = op.start[token],
                          to = op.stop[token];
            const float* query = op.query + head * op.query_strides.head + token * op.query_strides.token;
            for (int64_t c = 0; c < op.head_dim; c++) ((float*)queries)[c * QUERIES + q] = query[c] * scale;
            start[q / LANES][q % LANES] = from, stop[q / LANES][q % LANES] = to;
            earliest = std::min(earliest, from), open_from = std::max(open_from, from);
            latest = std::max(latest, to), open_to = std::min(open_to, to);
        }
        UNROLLED for (int v = 0; v < NARROW; v++) highest[v] = Floats{} - 3e38f, total[v] = Floats{};
        std::fill_n((float*)mixed, op.head_dim * QUERIES, 0.f);
    }

    void hide_unseen(Floats* scores, int64_t from, int64_t to) const {
        if (from >= open_from && to <= open_to) return;
        for (int32_t key = from; key < to; key++)
            UNROLLED for (int v = 0; v < NARROW; v++) {
                Floats& score = scores[(key - from) * NARROW + v];
                score = (start[v] <= key) & (key < stop[v]) ? score : Floats{} - INFINITY;
            }
    }

    // One step of the online softmax. Scores become probabilities, and `kept` the factor of what was mixed before.
    template <Floats DECAY(Floats)>
    INLINE void soften(Floats* scores, int64_t from, int64_t to, Floats* kept, Floats* squares) {
        hide_unseen(scores, from, to);
        Floats peaks[NARROW], sums[NARROW] = {};
        UNROLLED for (int v = 0; v < NARROW; v++) peaks[v] = highest[v];
        for (int64_t k = 0; k < to - from; k++)
            UNROLLED for (int v = 0; v < NARROW; v++)
                peaks[v] = peaks[v] > scores[k * NARROW + v] ? peaks[v] : scores[k * NARROW + v];
        for (int64_t k = 0; k < to - from; k++)
            UNROLLED for (int v = 0; v < NARROW; v++) {
                const Floats probability = scores[k * NARROW + v] = DECAY(scores[k * NARROW + v] - peaks[v]);
                sums[v] += probability;
                if (squares) squares[v] += probability * probability;
            }
        UNROLLED for (int v = 0; v < NARROW; v++) {
            kept[v] = decay(highest[v] - peaks[v]);
            total[v] = total[v] * kept[v] + sums[v], highest[v] = peaks[v];
        }
    }

    void attend(const KeyHead& head, int64_t width, int64_t from, int64_t to) {
        const float *keys = head.keys, *values = head.values;
        from = std::max(from, earliest), to = std::min(to, latest);
        if (from >= to) return;
        const int64_t depth = to - from;
        alignas(64) Floats scores[KEYS * NARROW], kept[NARROW];
        for (int64_t k = 0; k < depth; k += TALL)
            add_tile(depth - k, keys + (from + k) * width, width, 1, queries, width, nullptr, scores + k * NARROW);
        soften<decay>(scores, from, to, kept, nullptr);
        for (int64_t tiles = rounded_up(width, TALL), c = 0; tiles > 0; tiles--) {
            const int64_t tall = (width - c) / tiles;
            add_tile(tall, values + from * width + c, 1, width, scores, depth, kept, mixed + c * NARROW);
            c += tall;
        }
    }

    void finish(const SpanAttention& op, int64_t head) const {
        for (int64_t q = 0; q < count; q++) {
            const float sum = total[q / LANES][q % LANES],
                        share = sum == 0 ? 0 : 1 / sum;  // a query may see nothing
            float* output = op.output + ((first + q) * op.heads + head) * op.head_dim;
            for (int64_t c = 0; c < op.head_dim; c++) output[c] = ((float*)mixed)[c * QUERIES + q] * share;
        }
    }
};

template <class Head, class Block>
void span_attention(const SpanAttention& op, Member& member) {
    thread_local std::vector<char> memory;
    const int64_t width = op.head_dim, tasks = rounded_up(op.queries, BLOCKS_TOGETHER * QUERIES);  // for each head
    float* own = room<float>(memory, 2 * width * BLOCKS_TOGETHER * QUERIES);
    Head keys;
    int64_t copied = -1;
    member.share(op.heads * tasks, [&](int64_t task) {
        const int64_t head = task / tasks, key_head = head / (op.heads / op.key_heads);
        if (key_head != copied) keys.read(op, key_head);
        copied = key_head;
        Block blocks[BLOCKS_TOGETHER];
        const int64_t first = task % tasks * BLOCKS_TOGETHER * QUERIES;
        const int64_t count = std::min<int64_t>(BLOCKS_TOGETHER, rounded_up(op.queries - first, QUERIES));
        for (int64_t token = first; token < std::min(first + count * QUERIES, op.queries); token++) {
            fetch(op.query + head * op.query_strides.head + token * op.query_strides.token, width);
            fetch(op.output + (token * op.heads + head) * width, width);
        }
        for (int b = 0; b < count; b++)
            blocks[b].begin(op, head, first + b * QUERIES, (Floats*)(own + 2 * b * width * QUERIES));
        for (int64_t key = 0; key < op.keys; key += KEYS)
            for (int b = 0; b < count; b++) blocks[b].attend(keys, width, key, key + KEYS);
        for (int b = 0; b < count; b++) blocks[b].finish(op, head);
    });
}
