// Products in 16-bit integers, of which AVX2 multiplies twice as many at a time as of floats.
// With 8-bit and 4-bit codes, each BLOCK of inputs has a scale of its own, and results are float32's to about 2e-5.
// With bfloat16 weights, whole rows of both factors are scaled to the length LARGEST, so no sum can overflow
// (Cauchy-Schwarz) and none is scaled before its end. Results are float32's to about 5e-4.
#pragma once
#include <immintrin.h>

#include "float_products.h"

constexpr int INTEGER_STRIP = 16, INTEGER_TALL = 6, PACKED_INTEGER_TALL = 4;
constexpr int MANY_INTEGER_ROWS = 3 * PACKED_INTEGER_TALL;
constexpr float LARGEST = 32767;

struct InputBlock {
    int32_t pairs[BLOCK / 2];  // of the inputs whose codes lie 16 bits apart in a word
    float scale;
    int32_t negated_sum;  // times a zero point, it corrects the products
};

INLINE int64_t integer_tiles(int64_t rows) {
    return rounded_up(rows, rows > MANY_INTEGER_ROWS ? INTEGER_TALL : PACKED_INTEGER_TALL);
}

INLINE void round_block(const float* input, Format format, float row_length, InputBlock& block) {
    __m256 values[4];
    __m256i largest = {}, codes[4], sum = {};
    UNROLLED for (int v = 0; v < 4; v++) {  // compared as integers, among which NaN is the largest and so survives
        values[v] = _mm256_loadu_ps(input + 8 * v);
        largest = _mm256_max_epi32(largest, (__m256i)values[v] & _mm256_set1_epi32(0x7FFFFFFF));
    }
    largest = _mm256_max_epi32(largest, _mm256_permute2x128_si256(largest, largest, 1));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0x4E));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0xB1));
    const __m256 scale =
        (format == BFLOAT16 ? _mm256_set1_ps(row_length) : (__m256)largest) * (1 / LARGEST) + 1e-37f;
    const __m256 inverse = 1 / scale;
    UNROLLED for (int v = 0; v < 4; v++)
        sum = _mm256_sub_epi32(sum, codes[v] = _mm256_cvtps_epi32(values[v] * inverse));
    sum = _mm256_add_epi32(sum, _mm256_permute2x128_si256(sum, sum, 1));
    sum = _mm256_add_epi32(sum, _mm256_shuffle_epi32(sum, 0x4E));
    sum = _mm256_add_epi32(sum, _mm256_shuffle_epi32(sum, 0xB1));
    block.scale = scale[0], block.negated_sum = (int32_t)sum[0];
    const __m128i order = format == UINT4 ? _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)
                                          : _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
    UNROLLED for (int v = 0; v < 4; v += 2) {
        const __m256i packed = _mm256_permute4x64_epi64(_mm256_packs_epi32(codes[v], codes[v + 1]), 0xD8);
        const __m256i paired = _mm256_shuffle_epi8(packed, _mm256_broadcastsi128_si256(order));
        _mm256_storeu_si256((__m256i*)(block.pairs + 4 * v), format == BFLOAT16 ? packed : paired);
    }
}

// As (tiles, blocks, rows of the tile), the order in which they are read.
const InputBlock* rounded_inputs(const Linear& op, int64_t first, int64_t rows) {
    thread_local std::vector<char> memory;
    const int64_t count = rounded_up(op.inputs, BLOCK), whole = op.inputs / BLOCK, tiles = integer_tiles(rows);
    InputBlock* blocks = room<InputBlock>(memory, rows * count);
    for (int64_t index = 0; index < tiles; index++) {
        const int64_t begin = rows * index / tiles, tall = rows * (index + 1) / tiles - begin;
        for (int64_t r = 0; r < tall; r++) {
            const float* input = op.input + (first + begin + r) * op.inputs;
            const float length = op.format == BFLOAT16 ? std::sqrt(dot(input, input, op.inputs)) : 0;
            InputBlock* own = blocks + begin * count + r;
            for (int64_t b = 0; b < whole; b++) round_block(input + b * BLOCK, op.format, length, own[b * tall]);
            if (whole == count) continue;
            float padded[BLOCK] = {};
            std::copy(input + whole * BLOCK, input + op.inputs, padded);
            round_block(padded, op.format, length, own[whole * tall]);
        }
    }
    return blocks;
}

// The codes of 8 outputs for two inputs, as 16-bit integers.
template <Format FORMAT>
INLINE __m256i pairs_of(const uint32_t* words, int part) {
    const __m256i stored = _mm256_loadu_si256((const __m256i*)words);
    if (BITS[FORMAT] == 16) return stored;
    if (FORMAT == INT8) return _mm256_srai_epi16(part ? stored : _mm256_slli_epi16(stored, 8), 8);
    const __m256i shifted = part ? _mm256_srli_epi16(stored, 4 * part) : stored;
    return part == 3 ? shifted : shifted & _mm256_set1_epi16(15);
}

INLINE __m256 scales_at(const Linear& op, int64_t place) {
    if (op.has_float_scales) return _mm256_loadu_ps((const float*)op.scales + place);
    const __m128i stored = _mm_loadu_si128((const __m128i*)((const uint16_t*)op.scales + place));
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(stored), 16);
}

INLINE __m256i zeros_at(const Linear& op, int64_t place) {
    if (op.zeros) return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(op.zeros + place)));
    return _mm256_set1_epi32(op.format == UINT4 ? 8 : 0);
}

// With the format INT16 the words are `widened_codes`, and with BFLOAT16 `rounded_weights`.
template <Format FORMAT, int ROWS, int VECTORS>
void multiply_integers(const Linear& op, const Tile& tile, const InputBlock* blocks) {
    constexpr bool IS_WIDE = BITS[FORMAT] == 16, HAS_GROUPS = FORMAT != BFLOAT16;
    constexpr int PARTS = 16 / BITS[FORMAT], STRIDE = IS_WIDE ? INTEGER_STRIP : PANEL;
    const uint32_t* words = tile.words;
    const char* ahead = tile.ahead;
    const int64_t pace = tile.pace;
    int64_t place = place_of_group(op, tile.column, 0), group_end = op.group_size;
    __m256 totals[ROWS][VECTORS];
    __m256i sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] = __m256{}, sums[r][v] = __m256i{};
    auto add_scaled = [&](const InputBlock* own) __attribute__((always_inline)) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const __m256 scales = scales_at(op, place + 8 * v);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                totals[r][v] += _mm256_cvtepi32_ps(sums[r][v]) * (scales * own[r].scale);
                sums[r][v] = __m256i{};
            }
        }
    };
    fetch_outputs<ROWS>(op, tile);
    for (int64_t k = 0; k < op.inputs; k += BLOCK, blocks += ROWS) {
        if (HAS_GROUPS && k == group_end) place += PANEL, group_end += op.group_size;
        if (ROWS == 1) __builtin_prefetch((const char*)op.scales + (place + 8 * PANEL) * (op.has_float_scales ? 4 : 2));
        if (!IS_WIDE)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const __m256i zeros = zeros_at(op, place + 8 * v);
                UNROLLED for (int r = 0; r < ROWS; r++)
                    sums[r][v] = _mm256_mullo_epi32(zeros, _mm256_set1_epi32(blocks[r].negated_sum));
            }
        UNROLLED for (int pair = 0; pair < BLOCK / 2; pair++) {
            if (pair % (IS_WIDE ? 8 : PARTS) == 0) {
                UNROLLED for (int line = 0; line < VECTORS / 2; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
                ahead += pace;
            }
            __m256i weights[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++)
                weights[v] = pairs_of<FORMAT>(words + pair / PARTS * STRIDE + 8 * v, pair % PARTS);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const __m256i inputs = _mm256_set1_epi32(blocks[r].pairs[pair]);
                __m256i products[VECTORS];
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    products[v] = in_order(_mm256_madd_epi16(weights[v], inputs));
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[r][v] = in_order(_mm256_add_epi32(sums[r][v], products[v]));
            }
            if (ROWS > 1) asm volatile("" ::: "memory");
        }
        words += BLOCK / 2 / PARTS * STRIDE;
        if (HAS_GROUPS) add_scaled(blocks);
    }
    if (!HAS_GROUPS) add_scaled(blocks - ROWS);
    store<ROWS, 8 * VECTORS>(op, tile, (const float*)totals);
}

template <Format FORMAT, int ROWS>
void multiply_integer_strip(const Linear& op, const Tile& tile, const InputBlock* blocks, int64_t rows) {
    if (rows == ROWS) return multiply_integers<FORMAT, ROWS, 2>(op, tile, blocks);
    if constexpr (ROWS > (BITS[FORMAT] == 16 ? 4 : 2))
        multiply_integer_strip<FORMAT, ROWS - 1>(op, tile, blocks, rows);
}

// A strip's codes in 16 bits, less their zero points.
template <Format FORMAT>
const uint32_t* widened_codes(const Linear& op, const uint32_t* words, int64_t column) {
    constexpr int PARTS = 16 / BITS[FORMAT];
    thread_local std::vector<char> memory;
    uint32_t* strip = room<uint32_t>(memory, op.depth * PARTS * INTEGER_STRIP);
    for (int64_t row = 0, group = 0; row < op.depth; group++) {
        __m256i zeros[2];
        UNROLLED for (int v = 0; v < 2; v++) {
            zeros[v] = zeros_at(op, place_of_group(op, column + 8 * v, group));
            zeros[v] = _mm256_blend_epi16(zeros[v], _mm256_slli_epi32(zeros[v], 16), 0xAA);
        }
        for (const int64_t end = std::min(row + op.group_size / 2 / PARTS, op.depth); row < end; row++)
            UNROLLED for (int part = 0; part < PARTS; part++)
                UNROLLED for (int v = 0; v < 2; v++) {
                    const __m256i codes = pairs_of<FORMAT>(words + row * PANEL + 8 * v, part);
                    ((__m256i*)strip)[(row * PARTS + part) * 2 + v] = _mm256_sub_epi16(codes, zeros[v]);
                }
    }
    return strip;
}

// A strip's bfloat16 weights, divided by the scales of their outputs and rounded.
const uint32_t* rounded_weights(const Linear& op, const uint32_t* words, int64_t column) {
    thread_local std::vector<char> memory;
    uint32_t* strip = room<uint32_t>(memory, rounded_up(op.inputs, BLOCK) * BLOCK / 2 * INTEGER_STRIP);
    __m256 inverses[2];
    UNROLLED for (int v = 0; v < 2; v++) inverses[v] = 1 / scales_at(op, place_of_group(op, column + 8 * v, 0));
    for (int64_t row = 0; row < op.depth; row++)  // whatever lies in the rest of the last block meets only zeros
        UNROLLED for (int v = 0; v < 2; v++) {
            const __m256i pair = pairs_of<BFLOAT16>(words + row * PANEL + 8 * v, 0);
            const __m256i first = _mm256_cvtps_epi32((__m256)_mm256_slli_epi32(pair, 16) * inverses[v]);
            const __m256i second = _mm256_cvtps_epi32((__m256)(pair & _mm256_set1_epi32(0xFFFF0000)) * inverses[v]);
            ((__m256i*)strip)[row * 2 + v] = _mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xAA);
        }
    return strip;
}

// As `multiply_panel`.
template <Format FORMAT>
void multiply_integer_panel(const Linear& op, int64_t panel, int64_t first, int64_t rows,
                            const InputBlock* blocks) {
    constexpr bool HAS_CODES = FORMAT != BFLOAT16;  // if not, there are many rows
    const uint32_t* words = op.words + panel * op.depth * PANEL;
    const Tile whole = {words, PANEL, first, panel * PANEL, (const char*)words + READ_AHEAD, PANEL * 4};
    auto product = multiply_integer_strip<(HAS_CODES ? INT16 : BFLOAT16), INTEGER_TALL>;
    const bool widens = rows > MANY_INTEGER_ROWS;
    if constexpr (HAS_CODES) {
        if (rows == 1) return multiply_integers<FORMAT, 1, 4>(op, whole, blocks);
        if (!widens) product = multiply_integer_strip<FORMAT, PACKED_INTEGER_TALL>;
    }
    const int64_t tiles = integer_tiles(rows), passes = 2 * tiles, count = rounded_up(op.inputs, BLOCK);
    const int64_t pace = PANEL * (widens ? 2 * BITS[FORMAT] : 4) / passes;
    for (int64_t pass = 0, c = 0; c < PANEL; c += INTEGER_STRIP) {
        Tile tile = {words + c, PANEL, 0, whole.column + c, nullptr, pace};
        if (widens) tile.words = (HAS_CODES ? widened_codes<FORMAT> : rounded_weights)(op, tile.words, tile.column);
        for (int64_t index = 0; index < tiles; index++, pass++) {
            const int64_t begin = rows * index / tiles, end = rows * (index + 1) / tiles;
            tile.row = first + begin;
            tile.ahead = (const char*)(words + op.depth * PANEL * (passes + pass) / passes);
            product(op, tile, blocks + begin * count, end - begin);
        }
    }
}
