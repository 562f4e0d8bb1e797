// Attention of one new token for each sequence, to keys and values in pages.
#pragma once
#include "vectors.h"

constexpr int KEYS_AHEAD = 8;    // the processor's own prefetching stops at the end of each page of keys
constexpr int KEYS_AT_ONCE = 4;  // whose values are added in one pass over the channels

// Rotates each row's new key, stores it as the last of its `lengths` tokens, and attends to them.
struct Attention {
    float* query;
    const float *key, *value, *cos, *signed_sin;
    float *cached_keys, *cached_values;  // (pages, key heads, page_size, head_dim)
    const int64_t *pages, *lengths;
    const bool* visible;  // may hide some of a row's tokens
    float* output;
    int64_t rows, heads, key_heads, head_dim, page_size, max_pages;
};

void rotate(const Attention& op, int64_t row, const float* head, float* rotated) {
    const float *cos = op.cos + row * op.head_dim, *sin = op.signed_sin + row * op.head_dim;
    for (int64_t half = op.head_dim / 2, c = 0; c < half; c++) {
        const float first = head[c], second = head[c + half];
        rotated[c] = first * cos[c] + second * sin[c];
        rotated[c + half] = second * cos[c + half] + first * sin[c + half];
    }
}

// Where a key head's vector for one token of a row lies in the cache.
INLINE int64_t place_of(const Attention& op, int64_t row, int64_t key_head, int64_t token) {
    const int64_t page = op.pages[row * op.max_pages + token / op.page_size];
    return ((page * op.key_heads + key_head) * op.page_size + token % op.page_size) * op.head_dim;
}

// Adds `count` values, over VECTORS vectors of their channels.
template <int VECTORS>
INLINE void add_weighted(const float* weights, const float* values, const int64_t* places, int64_t count,
                         float* output) {
    Floats sums[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] = *(Floats*)(output + v * LANES);
    for (int64_t k = 0; k < count; k++) {
        fetch(values + places[k + KEYS_AHEAD], VECTORS * LANES);
        if (weights[k] != 0)  // a hidden token's values may be anything
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[v] += weights[k] * *(const Floats*)(values + places[k] + v * LANES);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) *(Floats*)(output + v * LANES) = sums[v];
}

void attend_one_head(const Attention& op, int64_t row, int64_t head) {
    const int64_t width = op.head_dim, count = op.lengths[row], key_head = head / (op.heads / op.key_heads);
    const bool* visible = op.visible ? op.visible + row * op.max_pages * op.page_size : nullptr;
    float *query = op.query + (row * op.heads + head) * width,
          *output = op.output + (row * op.heads + head) * width;
    rotate(op, row, query, query);

    thread_local std::vector<float> weight_memory;
    thread_local std::vector<int64_t> place_memory;
    weight_memory.resize(count), place_memory.resize(count + KEYS_AHEAD);
    float *weights = weight_memory.data(), highest = -3e38f;
    int64_t* places = place_memory.data();
    std::fill_n(places + count, KEYS_AHEAD, 0);
    for (int64_t first = 0; first < count; first += op.page_size) {
        const int64_t place = place_of(op, row, key_head, first);
        for (int64_t k = first; k < std::min(first + op.page_size, count); k++)
            places[k] = place + (k - first) * width;
    }
    const float scale = 1 / std::sqrt((float)width);
    for (int64_t k = 0; k < count; k++) {
        const int64_t ahead = k + KEYS_AHEAD;  // after the last keys, the first values
        fetch(ahead < count ? op.cached_keys + places[ahead] : op.cached_values + places[ahead - count], width);
        weights[k] = !visible || visible[k] ? dot(query, op.cached_keys + places[k], width) * scale : -INFINITY;
        highest = std::max(highest, weights[k]);
    }
    transform(weights, count, [=](Floats scores) { return decay(scores - highest); });
    const float total = sum_of(weights, count);

    std::fill_n(output, width, 0.f);
    for (int64_t first = 0; first < count; first += KEYS_AT_ONCE) {  // so that memory is read in order
        const int64_t keys = std::min<int64_t>(KEYS_AT_ONCE, count - first), *own = places + first;
        const float *values = op.cached_values, *shares = weights + first;
        int64_t c = 0;
        for (; c + 4 * LANES <= width; c += 4 * LANES) add_weighted<4>(shares, values + c, own, keys, output + c);
        for (; c + LANES <= width; c += LANES) add_weighted<1>(shares, values + c, own, keys, output + c);
        for (; c < width; c++)
            for (int64_t k = 0; k < keys; k++) output[c] += shares[k] != 0 ? shares[k] * values[own[k] + c] : 0;
    }
    for (int64_t c = 0; c < width; c++) output[c] = total == 0 ? 0 : output[c] / total;  // a query may see nothing
}

void attention(const Attention& op, Member& member) {
    const int64_t rows = op.rows, width = op.head_dim;
    for (int64_t i = member.begin(rows * op.key_heads); i < member.end(rows * op.key_heads); i++) {
        const int64_t row = i / op.key_heads, place = place_of(op, row, i % op.key_heads, op.lengths[row] - 1);
        rotate(op, row, op.key + i * width, op.cached_keys + place);
        std::copy_n(op.value + i * width, width, op.cached_values + place);
    }
    member.wait_for_all();
    // Heads that share keys go to one thread, if all threads get some.
    const int64_t together = rows * op.key_heads >= 2 * member.count ? op.heads / op.key_heads : 1;
    member.share(rows * op.heads / together, [&](int64_t task) {
        for (int64_t i = task * together; i < (task + 1) * together; i++)
            attend_one_head(op, i / op.heads, i % op.heads);
    });
}
