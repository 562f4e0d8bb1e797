// `span_attention` with both products in 16-bit integers, for a tower whose other products are so too.
// Whole vectors are scaled to a length, so no sum can overflow (Cauchy-Schwarz). Results are float32's to about 2e-4.
#pragma once
#include "span_attention.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// The length of a query and of a key, and of a query's probabilities and a channel's values for KEYS keys.
constexpr float LONGEST = 32766;

// A 32-bit word holds two factors. This sums the two products of each.
INLINE Ints multiply_pairs(Ints a, Ints b) {
#if defined(__AVX512BW__) && defined(__clang__)
    return (Ints)__builtin_ia32_pmaddwd512((Shorts)a, (Shorts)b);
#elif defined(__AVX512BW__)
    return (Ints)__builtin_ia32_pmaddwd512_mask((Shorts)a, (Shorts)b, Ints{}, -1);
#elif defined(WIDEST_VECTORS)
    return (a >> 16) * (b >> 16) + ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16);
#else
    return (Ints)__builtin_ia32_pmaddwd256((Shorts)a, (Shorts)b);
#endif
}

// Adding 1.5 * 2^23 leaves the nearest whole number in a float's lowest bits.
template <class Whole, class Real>
INLINE Whole as_pair(Real first, Real second) {
    Whole low, high;
    first += 0x1.8p23f, second += 0x1.8p23f;
    __builtin_memcpy(&low, &first, sizeof(low)), __builtin_memcpy(&high, &second, sizeof(high));
    return (low & 0xFFFF) | high << 16;
}

// As `add_tile`, with the sums multiplied by row_scales[r] and by lane_scales.
template <int ROWS = TALL>
INLINE void add_integer_tile(int64_t rows, const uint32_t* factors, int64_t row_step, int64_t step,
                             const Words* vectors, int64_t depth, const float* row_scales, const Floats* lane_scales,
                             const Floats* kept, Floats* results) {
    if constexpr (ROWS > 1)
        if (rows < ROWS)
            return add_integer_tile<ROWS - 1>(rows, factors, row_step, step, vectors, depth, row_scales, lane_scales,
                                              kept, results);
    Ints sums[ROWS][NARROW];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < NARROW; v++) sums[r][v] = Ints{};
    for (int64_t k = 0; k < depth; k++, factors += step, vectors += NARROW) {
        Ints own[NARROW];
        UNROLLED for (int v = 0; v < NARROW; v++) own[v] = (Ints)vectors[v];
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Ints factor = Ints{} + (int32_t)factors[r * row_step];
            Ints products[NARROW];
            UNROLLED for (int v = 0; v < NARROW; v++) products[v] = in_order(multiply_pairs(own[v], factor));
            UNROLLED for (int v = 0; v < NARROW; v++) sums[r][v] = in_order(sums[r][v] + products[v]);
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < NARROW; v++) {
            const Floats scaled = __builtin_convertvector(sums[r][v], Floats) * (lane_scales[v] * row_scales[r]);
            results[r * NARROW + v] = kept ? results[r * NARROW + v] * kept[v] + scaled : scaled;
        }
}

// `head_dim` is even.
struct IntegerKeyHead {
    uint32_t *keys, *values;           // (keys, pairs of channels) and (pairs of keys, channels)
    float *key_scales, *value_scales;  // (keys) and (blocks of KEYS, channels)

    void read(const SpanAttention& op, int64_t head) {
        thread_local std::vector<char> codes, scales;
        const int64_t width = op.head_dim, blocks = rounded_up(op.keys, KEYS), padded = blocks * KEYS;
        keys = room<uint32_t>(codes, padded * width), values = keys + padded * width / 2;
        key_scales = room<float>(scales, padded + (blocks + 1) * width), value_scales = key_scales + padded;
        float* inverses = value_scales + blocks * width;
        KeyHead plain;
        plain.read(op, head);
        for (int64_t token = 0; token < op.keys; token++) {
            const float* key = plain.keys + token * width;
            key_scales[token] = std::sqrt(dot(key, key, width)) / LONGEST + 1e-37f;
            const float inverse = 1 / key_scales[token];
            for (int64_t c = 0; c < width / 2; c++)
                keys[token * width / 2 + c] = as_pair<uint32_t>(key[2 * c] * inverse, key[2 * c + 1] * inverse);
        }
        for (int64_t first = 0; first < op.keys; first += KEYS) {
            const int64_t end = std::min<int64_t>(first + KEYS, op.keys);
            float* own = value_scales + first / KEYS * width;
            std::fill_n(own, width, 0.f);
            for (const float* value = plain.values + first * width; value < plain.values + end * width; value += width)
                for (int64_t c = 0; c < width; c++) own[c] += value[c] * value[c];
            for (int64_t c = 0; c < width; c++) {
                own[c] = std::sqrt(own[c]) / LONGEST + 1e-37f;
                inverses[c] = 1 / own[c];
            }
            for (int64_t token = first; token < end; token += 2) {  // a last key without a partner has itself
                const float *value = plain.values + token * width, *next = token + 1 < end ? value + width : value;
                for (int64_t c = 0; c < width; c++)
                    values[token / 2 * width + c] = as_pair<uint32_t>(value[c] * inverses[c], next[c] * inverses[c]);
            }
        }
    }
};

// e^x for x <= 0, to 4e-6. It is 2^n * 2^r with |r| <= 1/2.
INLINE Floats rough_decay(Floats x) {
    const Ints counts = ~(x < -40.f);
    x *= 1.44269504f;
    const Floats shifted = x + (0x1.8p23f + 127), r = x - (shifted - (0x1.8p23f + 127));
    const Floats series = (((0.00958285f * r + 0.05590642f) * r + 0.24024099f) * r + 0.69312419f) * r + 1;
    return (Floats)(counts & (Ints)(series * (Floats)((Words)shifted << 23)));
}

// Of the vectors that have these sums of squares.
INLINE Floats scale_for(Floats squares) {
    for (int lane = 0; lane < LANES; lane++) squares[lane] = std::sqrt(squares[lane]);
    return squares / LONGEST + 1e-37f;
}

struct IntegerQueryBlock : QueryBlock {
    Floats query_scales[NARROW];

    void begin(const SpanAttention& op, int64_t head, int64_t first_query, Floats* memory) {
        QueryBlock::begin(op, head, first_query, memory);
        for (int v = 0; v < NARROW; v++) {
            Floats squares = {};
            for (int64_t c = 0; c < op.head_dim; c++) squares += queries[c * NARROW + v] * queries[c * NARROW + v];
            query_scales[v] = scale_for(squares);
            const Floats inverse = 1 / query_scales[v];
            for (int64_t c = 0; c < op.head_dim; c += 2)
                ((Words*)queries)[c / 2 * NARROW + v] =
                    as_pair<Words>(queries[c * NARROW + v] * inverse, queries[(c + 1) * NARROW + v] * inverse);
        }
    }

    void attend(const IntegerKeyHead& head, int64_t width, int64_t from, int64_t to) {
        const float* value_scales = head.value_scales + from / KEYS * width;
        from = std::max(from, earliest & ~1), to = std::min(to, latest);
        if (from >= to) return;
        const int64_t depth = to - from, pairs = rounded_up(depth, 2);
        alignas(64) Floats scores[KEYS * NARROW], kept[NARROW], scales[NARROW];
        Floats squares[NARROW] = {};
        alignas(64) Words probabilities[KEYS / 2 * NARROW];
        for (int64_t k = 0; k < depth; k += TALL)
            add_integer_tile(depth - k, head.keys + (from + k) * width / 2, width / 2, 1, (const Words*)queries,
                             width / 2, head.key_scales + from + k, query_scales, nullptr, scores + k * NARROW);
        soften<rough_decay>(scores, from, to, kept, squares);
        if (depth % 2) std::fill_n((float*)(scores + depth * NARROW), QUERIES, 0.f);
        for (int v = 0; v < NARROW; v++) {
            scales[v] = scale_for(squares[v]);
            const Floats inverse = 1 / scales[v], *own = scores + v;
            for (int64_t k = 0; k < pairs; k++, own += 2 * NARROW)
                probabilities[k * NARROW + v] = as_pair<Words>(own[0] * inverse, own[NARROW] * inverse);
        }
        for (int64_t tiles = rounded_up(width, TALL), c = 0; tiles > 0; tiles--) {
            const int64_t tall = (width - c) / tiles;
            add_integer_tile(tall, head.values + from / 2 * width + c, 1, width, probabilities, pairs,
                             value_scales + c, scales, kept, mixed + c * NARROW);
            c += tall;
        }
    }
};
