// The operations of a decoding step, a prefill and a vision tower on a CPU. Python lists them (program.py), and `run`
// performs the list in one OpenMP region. Activations are float32.
// Each operation's arguments are a struct, whose fields program.py declares in the same order.
#include "linear.h"
#include "paged_attention.h"
#include "span_attention.h"
#ifdef __AVX2__
#include "integer_attention.h"
#endif

extern "C" int omp_get_thread_num(), omp_get_num_threads();  // Apple's compiler has no omp.h

constexpr int ROW_BLOCK = 192;  // rows that stay in the processor's cache while the panels pass
constexpr int FEW_ROWS = 4;     // memory sets the pace for these, and a thread reads it fastest in one stretch

struct Norm {  // each of `count` vectors by itself; vector i takes row i % weight_rows of the weight and the bias
    const float *input, *weight, *bias;
    float* output;
    int64_t count, width, weight_rows, centred;
    double eps;
};
struct Elementwise {  // changes `target` in place
    float* target;
    const float* other;
    int64_t count;
};
struct Gelu {  // in place
    float* target;
    int64_t count;
    enum : int64_t { EXACT, TANH, QUICK } form;
};
struct Reorder {  // output[:, c] = input[:, order[c]]
    const float* input;
    const int64_t* order;
    float* output;
    int64_t rows, width;
};
enum Kind : int64_t { LINEAR, NORM, ATTENTION, ADD, MULTIPLY, SWIGLU, SPAN_ATTENTION, GELU, REORDER };
struct Operation {
    Kind kind;
    int64_t together;  // this many operations, from this one on, are independent products
    const void* arguments;
};

// The threads share out blocks of rows times the panels of all the products, as if their weights were one matrix.
void linears(const Operation* operations, int64_t count, MultiplyPanel* const* libraries, Member& member) {
    auto product = [&](int64_t i) -> const Linear& { return *(const Linear*)operations[i].arguments; };
    const int64_t rows = product(0).rows, row_blocks = rounded_up(rows, ROW_BLOCK);
    int64_t panels = 0, block = -1, row = 0, tall = 0;
    for (int64_t i = 0; i < count; i++) panels += rounded_up(product(i).outputs, PANEL);
    const Linear* rounded = nullptr;
    auto multiply = [&](int64_t task) {
        if (task / panels != block) {
            block = task / panels, rounded = nullptr;
            row = rows * block / row_blocks, tall = rows * (block + 1) / row_blocks - row;
        }
        int64_t panel = task % panels, i = 0;
        while (panel * PANEL >= product(i).outputs) panel -= rounded_up(product(i++).outputs, PANEL);
        const Linear& op = product(i);
        libraries[op.scales ? op.format : FLOAT32](op, panel, row, tall, rounded);
    };
    const int64_t tasks = row_blocks * panels;
    if (rows > FEW_ROWS) return member.share(tasks, multiply);
    for (int64_t task = member.begin(tasks), end = member.end(tasks); task < end; task++) multiply(task);
}

void attend_to_spans(const SpanAttention& op, Member& member) {
#ifdef __AVX2__
    if (op.in_integers && PREFERS_INTEGERS && op.head_dim % 2 == 0)
        return span_attention<IntegerKeyHead, IntegerQueryBlock>(op, member);
#endif
    span_attention<KeyHead, QueryBlock>(op, member);
}

void norm(const Norm& op, const Member& member) {
    for (int64_t i = member.begin(op.count); i < member.end(op.count); i++) {
        const float* input = op.input + i * op.width;
        float *output = op.output + i * op.width, mean = 0;
        if (op.centred) mean = sum_of(input, op.width) / op.width;
        for (int64_t c = 0; c < op.width; c++) output[c] = input[c] - mean;
        const float scale = 1 / std::sqrt(dot(output, output, op.width) / op.width + (float)op.eps);
        const int64_t own = i % op.weight_rows * op.width;
        for (int64_t c = 0; c < op.width; c++) output[c] = output[c] * scale * op.weight[own + c];
        if (op.bias)
            for (int64_t c = 0; c < op.width; c++) output[c] += op.bias[own + c];
    }
}

void add(const Elementwise op, const Member& member) {
    for (int64_t i = member.begin(op.count), end = member.end(op.count); i < end; i++) op.target[i] += op.other[i];
}

void scale_by(const Elementwise op, const Member& member) {
    for (int64_t i = member.begin(op.count), end = member.end(op.count); i < end; i++) op.target[i] *= op.other[i];
}

void swiglu(const Elementwise op, const Member& member) {
    const int64_t begin = member.begin(op.count);
    transform(op.target + begin, member.end(op.count) - begin, [](Floats x) { return x * sigmoid(x); });
    scale_by(op, member);
}

// The normal distribution's mass above x >= 0, to 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Floats normal_tail(Floats x) {
    const Floats t = 1 / (1 + 0.2316419f * x);
    Floats series = {};
    UNROLLED for (float factor : {1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530})
        series = (series + factor) * t;
    return 0.39894228f * decay(-0.5f * x * x) * series;
}

void gelu(const Gelu op, const Member& member) {
    const int64_t begin = member.begin(op.count);
    transform(op.target + begin, member.end(op.count) - begin, [=](Floats x) {
        if (op.form == Gelu::TANH) return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
        if (op.form == Gelu::QUICK) return x * sigmoid(1.702f * x);
        const Floats tail = normal_tail(absolute(x));
        return x * (x > 0 ? 1 - tail : tail);
    });
}

void reorder(const Reorder op, const Member& member) {
    for (int64_t row = member.begin(op.rows); row < member.end(op.rows); row++)
        for (int64_t c = 0; c < op.width; c++)
            op.output[row * op.width + c] = op.input[row * op.width + op.order[c]];
}

// `libraries` has the builds of products.cpp that these operations need, by their format.
EXPORTED void run(const Operation* operations, int64_t count, MultiplyPanel* const* libraries, int64_t threads) {
    Team team;
    team.taken = std::vector<Counter>(threads);
#pragma omp parallel num_threads(threads)
    {
        Member member = {team, omp_get_thread_num(), omp_get_num_threads()};
        for (int64_t i = 0; i < count; i += operations[i].together) {
            const void* arguments = operations[i].arguments;
            switch (operations[i].kind) {
                case LINEAR: linears(operations + i, operations[i].together, libraries, member); break;
                case NORM: norm(*(const Norm*)arguments, member); break;
                case ATTENTION: attention(*(const Attention*)arguments, member); break;
                case ADD: add(*(const Elementwise*)arguments, member); break;
                case MULTIPLY: scale_by(*(const Elementwise*)arguments, member); break;
                case SWIGLU: swiglu(*(const Elementwise*)arguments, member); break;
                case SPAN_ATTENTION: attend_to_spans(*(const SpanAttention*)arguments, member); break;
                case GELU: gelu(*(const Gelu*)arguments, member); break;
                case REORDER: reorder(*(const Reorder*)arguments, member); break;
            }
            member.wait_for_all();
        }
    }
}
