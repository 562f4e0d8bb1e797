// Products with packed weights (packed_weight.py), computed in float32.
#pragma once
#include "linear.h"

constexpr int WIDE = PANEL / LANES;    // vectors across a panel
constexpr int STRIP = NARROW * LANES;  // outputs of a tile
constexpr int READ_AHEAD = 2048;       // bytes
constexpr int MANY_ROWS = 4 * TALL;    // for more, weights are widened once instead of in every tile
constexpr int PACKED_TALL = LANES == 8 ? 5 : TALL;  // unpacking needs a register, and AVX2's tallest tile takes all

struct Tile {
    const uint32_t* words;
    int64_t stride;  // from one row of words to the next
    int64_t row, column;
    const char* ahead;  // weights to fetch meanwhile
    int64_t pace;       // in bytes for each row of words
};

// A 32-bit word holds one output's weights for 32 / BITS consecutive inputs. An int8 comes out times 2^24.
template <Format FORMAT>
INLINE Floats weights_of(Words words, int part) {
    constexpr int WIDTH = BITS[FORMAT];
    if constexpr (FORMAT == FLOAT32) return (Floats)words;
    if constexpr (FORMAT == UINT4) return __builtin_convertvector((Ints)(words >> 4 * part & 15), Floats);
    Words top = words << (32 - WIDTH * (part + 1));
    if constexpr (FORMAT == FP8) return (Floats)((Words)((Ints)top >> 4) & 0x87F00000) * 0x1p120f;
    if (part > 0) top &= ~0u << (32 - WIDTH);
    return FORMAT == BFLOAT16 ? (Floats)top : __builtin_convertvector((Ints)top, Floats);
}

INLINE int64_t place_of_group(const Linear& op, int64_t column, int64_t group) {
    return (column / PANEL * op.groups + group) * PANEL + column % PANEL;
}

// weight = weights_of(...) * scale + offset
template <Format FORMAT>
INLINE void read_group(const Linear& op, int64_t place, Floats& scale, Floats& offset) {
    const Halves* halves = (const Halves*)((const uint16_t*)op.scales + place);  // bfloat16
    scale = op.has_float_scales ? *(const Floats*)((const float*)op.scales + place)
                                : (Floats)(__builtin_convertvector(*halves, Words) << 16);
    offset = op.zeros ? -scale * __builtin_convertvector(*(const Bytes*)(op.zeros + place), Floats)
                      : scale * (FORMAT == UINT4 ? -8.f : 0.f);
    if (FORMAT == INT8) scale *= 0x1p-24f;
}

void store_edge(const Linear& op, const Tile& tile, const float* results, int rows, int columns) {
    for (int r = 0; r < rows; r++)
        for (int64_t c = tile.column; c < op.outputs; c++) {
            float& output = op.output[(tile.row + r) * op.outputs + c];
            output =
                results[r * columns + c - tile.column] + (op.bias ? op.bias[c] : 0) + (op.accumulate ? output : 0);
        }
}

template <int ROWS, int COLUMNS>
INLINE void store(const Linear& op, const Tile& tile, const float* results) {
    if (tile.column + COLUMNS > op.outputs) return store_edge(op, tile, results, ROWS, COLUMNS);
    const int64_t outputs = op.outputs, accumulate = op.accumulate;
    float* output = op.output + tile.row * outputs + tile.column;
    Floats bias[COLUMNS / LANES];
    UNROLLED for (int v = 0; v < COLUMNS / LANES; v++)
        bias[v] = op.bias ? ((const Floats*)(op.bias + tile.column))[v] : Floats{};
    for (int r = 0; r < ROWS; r++, results += COLUMNS, output += outputs)
        UNROLLED for (int v = 0; v < COLUMNS / LANES; v++)
            ((Floats*)output)[v] =
                ((const Floats*)results)[v] + bias[v] + (accumulate ? ((Floats*)output)[v] : Floats{});
}

template <int ROWS>
INLINE void fetch_outputs(const Linear& op, const Tile& tile) {
    UNROLLED for (int r = 0; r < ROWS; r++)
        __builtin_prefetch(op.output + (tile.row + r) * op.outputs + tile.column, 1);
}

template <Format FORMAT, int ROWS, int VECTORS>
void multiply(const Linear& op, const Tile& tile) {
    constexpr int PARTS = 32 / BITS[FORMAT];
    constexpr bool IS_SCALED = BITS[FORMAT] < 16;
    // A single row scales each group's sum instead of each weight. More rows would run out of registers.
    constexpr bool SCALES_SUMS = IS_SCALED && ROWS == 1;
    const int64_t inputs = op.inputs, pace = tile.pace, stride = tile.stride;
    const uint32_t* words = tile.words;
    const float* input = op.input + tile.row * inputs;
    const char* ahead = tile.ahead;
    Floats sums[ROWS][VECTORS] = {}, scales[VECTORS] = {}, offsets[VECTORS] = {}, scaled_sums[VECTORS] = {};
    float input_sum = 0;
    fetch_outputs<ROWS>(op, tile);

    auto add_products = [&](int64_t k, int part) __attribute__((always_inline)) {
        Floats weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            weights[v] = weights_of<FORMAT>(*(const Words*)(words + v * LANES), part);
            if (IS_SCALED && !SCALES_SUMS) weights[v] = weights[v] * scales[v] + offsets[v];
        }
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += weights[v] * input[r * inputs + k + part];
        if (SCALES_SUMS && FORMAT != FP8) input_sum += input[k + part];
        asm volatile("" ::: "memory");  // or the compiler keeps the words in registers, and spills the sums
    };
    for (int64_t k = 0, place = place_of_group(op, tile.column, 0); k < inputs; place += PANEL) {
        const int64_t end = IS_SCALED ? std::min(k + op.group_size, inputs) : inputs;
        if (IS_SCALED)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                read_group<FORMAT>(op, place + v * LANES, scales[v], offsets[v]);
        for (; k + PARTS <= end; k += PARTS, words += stride, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            if (VECTORS == WIDE) __builtin_prefetch(ahead + 64, 0, 2);
            UNROLLED for (int part = 0; part < PARTS; part++) add_products(k, part);
        }
        UNROLLED for (int part = 0; part < PARTS - 1; part++)
            if (k + part < end) add_products(k, part);
        if (SCALES_SUMS)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                scaled_sums[v] += sums[0][v] * scales[v] + input_sum * offsets[v];
                sums[0][v] = Floats{};
            }
        k = end, input_sum = 0;
    }
    Floats results[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) results[r][v] = SCALES_SUMS ? scaled_sums[v] : sums[r][v];
    store<ROWS, VECTORS * LANES>(op, tile, (const float*)results);
}

template <Format FORMAT, int ROWS>
void multiply_strip(const Linear& op, const Tile& tile, int64_t rows) {
    if (rows == ROWS) return multiply<FORMAT, ROWS, NARROW>(op, tile);
    if constexpr (ROWS > 2) multiply_strip<FORMAT, ROWS - 1>(op, tile, rows);
}

template <Format FORMAT>
const uint32_t* widened(const Linear& op, const uint32_t* words, int64_t column) {
    constexpr int PARTS = 32 / BITS[FORMAT];
    thread_local std::vector<char> memory;
    Floats *strip = (Floats*)room<float>(memory, op.depth * PARTS * STRIP), scales[NARROW], offsets[NARROW];
    for (int64_t k = 0, end = 0, group = 0; k < op.inputs; k += PARTS, words += PANEL) {
        if (BITS[FORMAT] < 16 && k == end) {
            const int64_t place = place_of_group(op, column, group++);
            UNROLLED for (int v = 0; v < NARROW; v++) read_group<FORMAT>(op, place + v * LANES, scales[v], offsets[v]);
            end += op.group_size;
        }
        UNROLLED for (int part = 0; part < PARTS; part++)
            UNROLLED for (int v = 0; v < NARROW; v++) {
                const Floats weights = weights_of<FORMAT>(*(const Words*)(words + v * LANES), part);
                strip[(k + part) * NARROW + v] = BITS[FORMAT] < 16 ? weights * scales[v] + offsets[v] : weights;
            }
    }
    return (const uint32_t*)strip;
}

// One panel of outputs for some rows.
template <Format FORMAT>
void multiply_panel(const Linear& op, int64_t panel, int64_t first, int64_t rows) {
    const uint32_t* words = op.words + panel * op.depth * PANEL;
    const Tile whole = {words, PANEL, first, panel * PANEL, (const char*)words + READ_AHEAD, PANEL * 4};
    if (rows == 1) return multiply<FORMAT, 1, WIDE>(op, whole);
    if (rows == 2) return multiply<FORMAT, 2, WIDE>(op, whole);
    // The panel is passed several times. Each pass fetches its share of the next one.
    const bool widens = rows > MANY_ROWS;
    const int64_t tiles = rounded_up(rows, widens || FORMAT == FLOAT32 ? TALL : PACKED_TALL);
    const int64_t passes = tiles * (PANEL / STRIP), pace = PANEL * (widens ? BITS[FORMAT] / 4 : 8) / (2 * passes);
    for (int64_t pass = 0, c = 0; c < PANEL; c += STRIP) {
        Tile tile = {words + c, PANEL, 0, whole.column + c, nullptr, pace};
        if (widens) tile.words = widened<FORMAT>(op, tile.words, tile.column), tile.stride = STRIP;
        for (int64_t index = 0; index < tiles; index++, pass++) {
            const int64_t begin = rows * index / tiles, end = rows * (index + 1) / tiles;
            tile.row = first + begin;
            tile.ahead = (const char*)(words + op.depth * PANEL * (passes + pass) / passes);
            constexpr int TALLEST = FORMAT == FLOAT32 ? TALL : PACKED_TALL;
            (widens ? multiply_strip<FLOAT32, TALL> : multiply_strip<FORMAT, TALLEST>)(op, tile, end - begin);
        }
    }
}
