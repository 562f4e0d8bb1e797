// The vectors and threads of all operations. GCC's vector types give AVX2, AVX-512 and NEON from one source.
#pragma once
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <thread>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define EXPORTED extern "C" __attribute__((visibility("default")))
#define UNROLLED _Pragma("GCC unroll 16")

// A product's tile keeps TALL rows by NARROW vectors of sums in registers.
#if defined(__AVX512F__) || defined(WIDEST_VECTORS)  // the latter lets any machine test these sizes
constexpr int LANES = 16, TALL = 12, NARROW = 2;
#elif defined(__AVX2__)
constexpr int LANES = 8, TALL = 6, NARROW = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, TALL = 5, NARROW = 4;
#else
constexpr int LANES = 4, TALL = 4, NARROW = 2;
#endif
// On x86. Intel's AVX-512 multiplies many rows of floats faster than integers. Not so AMD's Zen 4.
#ifdef __AVX512F__
const bool PREFERS_INTEGERS = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
const bool PREFERS_INTEGERS = true;
#endif
constexpr int PATIENCE = 100000;  // spins at a barrier before the core is offered to others

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE int64_t rounded_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }  // in units

struct alignas(64) Counter : std::atomic<int64_t> {};

// The threads of one run. OpenMP's own barrier goes to sleep at once in a process that has more threads than cores,
// as a server has, and a step passes hundreds of barriers.
struct Team {
    alignas(64) std::atomic<int64_t> arrivals{0};
    std::vector<Counter> taken;  // from each thread's stretch of tasks
};
struct Member {
    Team& team;
    int64_t index, count, awaited = 0, taken_before = 0;

    int64_t begin(int64_t total) const { return total * index / count; }
    int64_t end(int64_t total) const { return total * (index + 1) / count; }
    // Each thread does its own stretch of the tasks and then helps the others, as cores may differ in speed.
    template <class Work>
    void share(int64_t total, Work work) {
        const int64_t stretch = rounded_up(total, count);
        for (int64_t turn = 0; turn < count; turn++) {
            const int64_t owner = (index + turn) % count;
            for (int64_t place; (place = team.taken[owner]++ - taken_before) < stretch;)
                if (owner * stretch + place < total) work(owner * stretch + place);
        }
        taken_before += stretch + count;  // every thread has asked once too often
    }
    void wait_for_all() {
        awaited += count;
        team.arrivals++;
        for (int64_t spins = 0; team.arrivals < awaited; spins++)
            if (spins > PATIENCE) std::this_thread::yield();
    }
};

// Room for `count` items from a cache line on. Each thread keeps one such memory for each purpose.
template <class Item>
Item* room(std::vector<char>& memory, int64_t count) {
    memory.resize(std::max(memory.size(), count * sizeof(Item) + 64));
    return (Item*)(memory.data() + -(uintptr_t)memory.data() % 64);
}

// The compiler would reorder additions of integers, and spill their operands. AVX-512's tiles leave registers for that.
template <class Vector>
INLINE Vector in_order(Vector value) {
    if constexpr (sizeof(Vector) == 32) asm volatile("" : "+x"(value));
    return value;
}

INLINE void fetch(const float* values, int64_t count) {
    for (int64_t c = 0; c < count; c += 16) __builtin_prefetch(values + c, 0, 2);
}

// e^x for x <= 0. It is 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series to the 7th power is exact in float32.
INLINE Floats decay(Floats x) {
    const Floats shifted = x * 1.44269504f + (0x1.8p23f + 127);
    const Floats n = shifted - (0x1.8p23f + 127);  // a whole number, which `shifted` has in its lowest bits
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = r * (1.f / 5040) + 1.f / 720;
    UNROLLED for (float factorial : {120, 24, 6, 2, 1, 1}) series = series * r + 1 / factorial;
    return (Floats)(~(x < -87.f) & (Ints)(series * (Floats)((Words)shifted << 23)));
}

INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

INLINE Floats sigmoid(Floats x) {
    const Floats small = decay(-absolute(x));
    return (x > 0 ? Floats{} + 1 : small) / (1 + small);
}

// Replaces `count` values by a function of their vectors.
template <class Function>
INLINE void transform(float* values, int64_t count, Function function) {
    for (; count >= LANES; count -= LANES, values += LANES) *(Floats*)values = function(*(Floats*)values);
    Floats rest = {};
    for (int lane = 0; lane < count; lane++) rest[lane] = values[lane];
    rest = function(rest);
    for (int lane = 0; lane < count; lane++) values[lane] = rest[lane];
}

INLINE float sum_of(const float* values, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += values[i];
    return sum;
}

INLINE float dot(const float* a, const float* b, int64_t count) {
    Floats sums[4] = {};  // several, so that no addition waits for the last
    float sum = 0;
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLLED for (int v = 0; v < 4; v++) sums[v] += ((const Floats*)(a + i))[v] * ((const Floats*)(b + i))[v];
    for (; i + LANES <= count; i += LANES) sums[0] += *(const Floats*)(a + i) * *(const Floats*)(b + i);
    for (; i < count; i++) sum += a[i] * b[i];
    const Floats whole = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    Quad lanes = {};
    UNROLLED for (int part = 0; part < LANES / 4; part++) lanes += ((const Quad*)&whole)[part];
    return sum + ((lanes[0] + lanes[2]) + (lanes[1] + lanes[3]));
}
