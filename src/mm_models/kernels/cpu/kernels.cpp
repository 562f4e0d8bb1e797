// The operations of a decoding step on a CPU. Python lists them (program.py); `run` performs the list in one
// OpenMP region. Activations and sums are float32. GCC's vector types give AVX2, AVX-512 and NEON from one source.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <thread>
#include <vector>

extern "C" int omp_get_thread_num(), omp_get_num_threads();  // Apple's compiler has no omp.h

namespace {

// A product's tile keeps TALL rows by NARROW vectors of sums in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, TALL = 12, NARROW = 2;
#elif defined(__AVX2__)
constexpr int LANES = 8, TALL = 6, NARROW = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, TALL = 5, NARROW = 4;
#else
constexpr int LANES = 4, TALL = 4, NARROW = 2;
#endif
constexpr int PANEL = 32;             // outputs whose weights lie side by side; see packed_weight.py
constexpr int GROUP = 32;             // inputs that share the scale of 8-bit weights
constexpr int WIDE = PANEL / LANES;   // vectors across a panel
constexpr int ROW_BLOCK = 16 * TALL;  // rows that stay in the processor's cache while the panels pass
constexpr int READ_AHEAD = 2048;      // bytes
constexpr int KEYS_AHEAD = 8;         // the processor's own prefetching stops at the end of each page of keys
constexpr int MANY_ROWS = 4 * TALL;   // for more, a panel is widened to float32 once instead of in every tile
constexpr int PATIENCE = 100000;      // spins at a barrier before the core is offered to others

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// The arguments of each operation. program.py declares the same fields in the same order.
struct Linear {  // output = scale * input @ weight.T + bias, added to what is there if `accumulate`
    const float* input;
    const uint32_t* words;
    const uint16_t* scales;
    const float* bias;
    float* output;
    int64_t rows, inputs, outputs, bits, accumulate;
    double scale;
};
struct Norm {  // each of `count` vectors by itself; vector i takes row i % weight_rows of the weight and the bias
    const float *input, *weight, *bias;
    float* output;
    int64_t count, width, weight_rows, centred;
    double eps;
};
struct Attention {  // rotates each row's new key, stores it as the last of its `lengths` tokens, and attends to them
    float* query;
    const float *key, *value, *cos, *signed_sin;
    float *cached_keys, *cached_values;  // (pages, key heads, page_size, head_dim)
    const int64_t *pages, *lengths;
    const bool* visible;  // may hide some of a row's tokens
    float* output;
    int64_t rows, heads, key_heads, head_dim, page_size, max_pages;
};
struct Elementwise {  // changes `target` in place
    float* target;
    const float* other;
    int64_t count;
};
enum Kind : int64_t { LINEAR, NORM, ATTENTION, ADD, MULTIPLY, SWIGLU };
struct Operation {
    Kind kind;
    int64_t together;  // this many operations, from this one on, are independent products
    const void* arguments;
};

// The threads of one run. OpenMP's own barrier goes to sleep at once in a process that has more threads than cores,
// as a server has, and a step passes hundreds of barriers.
struct Team {
    alignas(64) std::atomic<int64_t> arrivals{0};
    alignas(64) std::atomic<int64_t> tickets{0};  // for work that is taken piece by piece
};
struct Member {
    Team& team;
    int64_t index, count, awaited = 0;

    int64_t begin(int64_t total) const { return total * index / count; }
    int64_t end(int64_t total) const { return total * (index + 1) / count; }
    void wait_for_all() {
        awaited += count;
        team.arrivals++;
        for (int64_t spins = 0; team.arrivals < awaited; spins++)
            if (spins > PATIENCE) std::this_thread::yield();
    }
};

// A 32-bit word holds one output's weights for 32 / BITS consecutive inputs.
template <int BITS>
INLINE Floats weights_of(Words words, int part) {
    if (BITS == 32) return (Floats)words;
    Words top = words << (32 - BITS * (part + 1));
    if (part > 0) top &= ~0u << (32 - BITS);
    return BITS == 16 ? (Floats)top : __builtin_convertvector((Ints)top, Floats);  // an int8 comes out times 2^24
}

struct Tile {
    const uint32_t* panel;
    int64_t row, column;
    const char* ahead;  // weights to fetch meanwhile
    int64_t pace;       // in bytes for each row of words
};

INLINE Floats scales_of(const Linear& op, int64_t column, int64_t input) {
    const int64_t groups = (op.inputs + GROUP - 1) / GROUP;
    const uint16_t* stored = op.scales + (column / PANEL * groups + input / GROUP) * PANEL + column % PANEL;  // bfloat16
    return (Floats)(__builtin_convertvector(*(const Halves*)stored, Words) << 16) * 0x1p-24f;
}

template <int BITS, int ROWS, int VECTORS>
void multiply(const Linear& op, const Tile& tile) {
    constexpr int PARTS = 32 / BITS;
    const int64_t inputs = op.inputs, pace = tile.pace;
    const uint32_t* words = tile.panel + tile.column % PANEL;
    const float* input = op.input + tile.row * inputs;
    const char* ahead = tile.ahead;
    // A single row scales each group's sum instead of each weight. More rows would run out of registers.
    constexpr bool SCALES_SUMS = BITS == 8 && ROWS == 1;
    Floats sums[ROWS][VECTORS] = {}, scales[VECTORS] = {}, scaled_sums[VECTORS] = {};

    auto add_products = [&](int64_t k, int part) __attribute__((always_inline)) {
        Floats weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            weights[v] = weights_of<BITS>(*(const Words*)(words + v * LANES), part);
            if (BITS == 8 && !SCALES_SUMS) weights[v] *= scales[v];
        }
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += weights[v] * input[r * inputs + k + part];
        asm volatile("" ::: "memory");  // or the compiler keeps the words in registers, and spills the sums
    };
    for (int64_t k = 0; k < inputs;) {
        const int64_t end = BITS == 8 ? std::min(k + GROUP, inputs) : inputs;
        if (BITS == 8) UNROLLED for (int v = 0; v < VECTORS; v++) scales[v] = scales_of(op, tile.column + v * LANES, k);
        for (; k + PARTS <= end; k += PARTS, words += PANEL, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            if (VECTORS == WIDE) __builtin_prefetch(ahead + 64, 0, 2);
            UNROLLED for (int part = 0; part < PARTS; part++) add_products(k, part);
        }
        UNROLLED for (int part = 0; part < PARTS - 1; part++)
            if (k + part < end) add_products(k, part);
        if (SCALES_SUMS) UNROLLED for (int v = 0; v < VECTORS; v++) {
            scaled_sums[v] += sums[0][v] * scales[v];
            sums[0][v] = Floats{};
        }
        k = end;
    }
    if (SCALES_SUMS) UNROLLED for (int v = 0; v < VECTORS; v++) sums[0][v] = scaled_sums[v];

    const float scale = op.scale;
    float results[ROWS][VECTORS * LANES];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) *(Floats*)&results[r][v * LANES] = sums[r][v] * scale;
    const int64_t width = std::min<int64_t>(VECTORS * LANES, op.outputs - tile.column);
    for (int r = 0; r < ROWS; r++) {
        float* output = op.output + (tile.row + r) * op.outputs + tile.column;
        int64_t c = 0;
        for (; c + LANES <= width; c += LANES) {
            Floats sum = *(Floats*)&results[r][c];
            if (op.bias) sum += *(const Floats*)(op.bias + tile.column + c);
            if (op.accumulate) sum += *(Floats*)(output + c);
            *(Floats*)(output + c) = sum;
        }
        for (; c < width; c++)
            output[c] = results[r][c] + (op.bias ? op.bias[tile.column + c] : 0) + (op.accumulate ? output[c] : 0);
    }
}

template <int BITS, int ROWS = TALL>
void multiply_narrow(const Linear& op, const Tile& tile, int64_t rows) {
    if (rows == ROWS) return multiply<BITS, ROWS, NARROW>(op, tile);
    if constexpr (ROWS > 2) multiply_narrow<BITS, ROWS - 1>(op, tile, rows);
}

template <int BITS>
const uint32_t* widened(const Linear& op, const uint32_t* words, int64_t column) {
    constexpr int PARTS = 32 / BITS;
    thread_local std::vector<uint32_t> memory;
    memory.resize((op.inputs + 1) * PANEL);
    uint32_t* panel = memory.data() + -(uintptr_t)memory.data() % 64 / 4;  // on a cache line
    for (int64_t k = 0; k < op.inputs; k++)
        UNROLLED for (int c = 0; c < PANEL; c += LANES) {
            const Floats weights = weights_of<BITS>(*(const Words*)(words + k / PARTS * PANEL + c), k % PARTS);
            *(Floats*)(panel + k * PANEL + c) = BITS == 8 ? weights * scales_of(op, column + c, k) : weights;
        }
    return panel;
}

// One panel of outputs for some rows.
template <int BITS>
void multiply_panel(const Linear& op, int64_t panel, int64_t first, int64_t rows) {
    const int64_t size = (op.inputs * BITS + 31) / 32 * PANEL, bytes = 4 * size, column = panel * PANEL;
    const uint32_t* words = op.words + panel * size;
    const char* here = (const char*)words;
    if (rows == 1) return multiply<BITS, 1, WIDE>(op, {words, first, column, here + READ_AHEAD, PANEL * 4});
    if (rows == 2) return multiply<BITS, 2, WIDE>(op, {words, first, column, here + READ_AHEAD, PANEL * 4});
    const bool widens = BITS < 32 && rows > MANY_ROWS;
    if (widens) words = widened<BITS>(op, words, column);
    // The panel is passed several times. Each pass fetches its share of the next one.
    const int64_t tiles = (rows + TALL - 1) / TALL, passes = tiles * (WIDE / NARROW);
    const int64_t pace = PANEL * (widens ? BITS / 8 : 4) / passes;
    for (int64_t pass = 0; pass < passes; pass++) {
        const int64_t index = pass % tiles, begin = rows * index / tiles, end = rows * (index + 1) / tiles;
        const char* ahead = here + bytes + bytes * pass / passes;
        const Tile tile = {words, first + begin, column + pass / tiles * NARROW * LANES, ahead, pace};
        (widens ? multiply_narrow<32> : multiply_narrow<BITS>)(op, tile, end - begin);
    }
}

int64_t panels_of(const Linear& op) { return (op.outputs + PANEL - 1) / PANEL; }

// The threads share out the panels of all the products, as if their weights were one matrix.
void linears(const Operation* operations, int64_t count, const Member& member) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += panels_of(*(const Linear*)operations[i].arguments);
    int64_t begin = member.begin(total), end = member.end(total);
    for (int64_t i = 0; i < count; i++) {
        const Linear& op = *(const Linear*)operations[i].arguments;
        const auto product = op.bits == 32 ? multiply_panel<32> : op.bits == 16 ? multiply_panel<16> : multiply_panel<8>;
        for (int64_t row = 0; row < op.rows; row += ROW_BLOCK)
            for (int64_t panel = std::max<int64_t>(begin, 0); panel < std::min(end, panels_of(op)); panel++)
                product(op, panel, row, std::min<int64_t>(ROW_BLOCK, op.rows - row));
        begin -= panels_of(op), end -= panels_of(op);
    }
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series to the 7th power is exact in float32. It vectorises.
INLINE float exponential(float x) {
    const float bounded = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
    const float n = (bounded * 1.44269504f + 0x1.8p23f) - 0x1.8p23f;  // rounds to a whole number
    const float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1;
    UNROLLED for (int power = 7; power > 0; power--) series = 1 + series * (r * (1.f / power));
    const int32_t bits = ((int32_t)n + 127) << 23;
    float two_to_the_n;
    __builtin_memcpy(&two_to_the_n, &bits, 4);
    return x < -87.f ? 0 : series * two_to_the_n;
}

INLINE float dot(const float* a, const float* b, int64_t count) {
    Floats sums = {};
    float sum = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const Floats*)(a + i) * *(const Floats*)(b + i);
    for (; i < count; i++) sum += a[i] * b[i];
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2)
        UNROLLED for (int lane = 0; lane < half; lane++) sums[lane] += sums[lane + half];
    return sum + sums[0];
}

void norm(const Norm& op, const Member& member) {
    for (int64_t i = member.begin(op.count); i < member.end(op.count); i++) {
        const float* input = op.input + i * op.width;
        float *output = op.output + i * op.width, mean = 0;
        if (op.centred)
            for (int64_t c = 0; c < op.width; c++) mean += input[c];
        mean /= op.width;
        for (int64_t c = 0; c < op.width; c++) output[c] = input[c] - mean;
        const float scale = 1 / std::sqrt(dot(output, output, op.width) / op.width + (float)op.eps);
        const int64_t own = i % op.weight_rows * op.width;
        for (int64_t c = 0; c < op.width; c++) output[c] = output[c] * scale * op.weight[own + c];
        if (op.bias)
            for (int64_t c = 0; c < op.width; c++) output[c] += op.bias[own + c];
    }
}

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

// The sum of `count` values, over VECTORS vectors of their channels.
template <int VECTORS>
INLINE void weighted_sum(const float* weights, const float* values, const int64_t* places, int64_t count, float* output) {
    Floats sums[VECTORS] = {};
    for (int64_t k = 0; k < count; k++) {
        if (k + KEYS_AHEAD < count)
            UNROLLED for (int c = 0; c < VECTORS * LANES; c += 16) __builtin_prefetch(values + places[k + KEYS_AHEAD] + c);
        if (weights[k] != 0)  // a hidden token's values may be anything
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[v] += weights[k] * *(const Floats*)(values + places[k] + v * LANES);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) *(Floats*)(output + v * LANES) = sums[v];
}

void attend_one_head(const Attention& op, int64_t row, int64_t head) {
    const int64_t width = op.head_dim, count = op.lengths[row], key_head = head / (op.heads / op.key_heads);
    const bool* visible = op.visible ? op.visible + row * op.max_pages * op.page_size : nullptr;
    float *query = op.query + (row * op.heads + head) * width, *output = op.output + (row * op.heads + head) * width;
    rotate(op, row, query, query);

    thread_local std::vector<float> weight_memory;
    thread_local std::vector<int64_t> place_memory;
    weight_memory.resize(count), place_memory.resize(count);
    float *weights = weight_memory.data(), highest = -3e38f, total = 0;
    int64_t* places = place_memory.data();
    for (int64_t first = 0; first < count; first += op.page_size) {
        const int64_t place = place_of(op, row, key_head, first);
        for (int64_t k = first; k < std::min(first + op.page_size, count); k++) places[k] = place + (k - first) * width;
    }
    const float scale = 1 / std::sqrt((float)width);
    for (int64_t k = 0; k < count; k++) {
        if (k + KEYS_AHEAD < count)
            for (int64_t c = 0; c < width; c += 16) __builtin_prefetch(op.cached_keys + places[k + KEYS_AHEAD] + c);
        weights[k] = !visible || visible[k] ? dot(query, op.cached_keys + places[k], width) * scale : -INFINITY;
        highest = std::max(highest, weights[k]);
    }
#pragma omp simd reduction(+ : total)
    for (int64_t k = 0; k < count; k++) total += weights[k] = exponential(weights[k] - highest);

    const float* values = op.cached_values;
    int64_t c = 0;
    for (; c + 8 * LANES <= width; c += 8 * LANES) weighted_sum<8>(weights, values + c, places, count, output + c);
    for (; c + 4 * LANES <= width; c += 4 * LANES) weighted_sum<4>(weights, values + c, places, count, output + c);
    for (; c + LANES <= width; c += LANES) weighted_sum<1>(weights, values + c, places, count, output + c);
    for (; c < width; c++) {
        output[c] = 0;
        for (int64_t k = 0; k < count; k++) output[c] += weights[k] != 0 ? weights[k] * values[places[k] + c] : 0;
    }
    for (c = 0; c < width; c++) output[c] = total == 0 ? 0 : output[c] / total;  // a query may see nothing
}

void attention(const Attention& op, Member& member) {
    const int64_t rows = op.rows, width = op.head_dim;
    for (int64_t i = member.begin(rows * op.key_heads); i < member.end(rows * op.key_heads); i++) {
        const int64_t row = i / op.key_heads, place = place_of(op, row, i % op.key_heads, op.lengths[row] - 1);
        rotate(op, row, op.key + i * width, op.cached_keys + place);
        std::copy_n(op.value + i * width, width, op.cached_values + place);
    }
    if (member.index == 0) member.team.tickets = 0;
    member.wait_for_all();
    // Rows differ in length, so threads take heads as they come: those that share keys together, if all get some.
    const int64_t together = rows * op.key_heads >= 2 * member.count ? op.heads / op.key_heads : 1;
    for (int64_t first; (first = together * member.team.tickets++) < rows * op.heads;)
        for (int64_t i = first; i < first + together; i++) attend_one_head(op, i / op.heads, i % op.heads);
}

void add(const Elementwise op, const Member& member) {
    for (int64_t i = member.begin(op.count), end = member.end(op.count); i < end; i++) op.target[i] += op.other[i];
}

void scale_by(const Elementwise op, const Member& member) {
    for (int64_t i = member.begin(op.count), end = member.end(op.count); i < end; i++) op.target[i] *= op.other[i];
}

void swiglu(const Elementwise op, const Member& member) {
    for (int64_t i = member.begin(op.count), end = member.end(op.count); i < end; i++)
        op.target[i] = op.target[i] / (1 + exponential(-op.target[i])) * op.other[i];
}

}  // namespace

extern "C" void run(const Operation* operations, int64_t count, int64_t threads) {
    Team team;
#pragma omp parallel num_threads(threads)
    {
        Member member = {team, omp_get_thread_num(), omp_get_num_threads()};
        for (int64_t i = 0; i < count; i += operations[i].together) {
            const void* arguments = operations[i].arguments;
            switch (operations[i].kind) {
                case LINEAR: linears(operations + i, operations[i].together, member); break;
                case NORM: norm(*(const Norm*)arguments, member); break;
                case ATTENTION: attention(*(const Attention*)arguments, member); break;
                case ADD: add(*(const Elementwise*)arguments, member); break;
                case MULTIPLY: scale_by(*(const Elementwise*)arguments, member); break;
                case SWIGLU: swiglu(*(const Elementwise*)arguments, member); break;
            }
            member.wait_for_all();
        }
    }
}
