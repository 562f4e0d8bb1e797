// The products for one format of weights, OWN_FORMAT. They are slow to build, so a model gets only its own.
// FLOAT32 stands for all weights without scales, and so BFLOAT16 only for those that are multiplied in integers.
#include "float_products.h"
#if defined(__AVX2__) && defined(HAS_INTEGERS)
#include "integer_products.h"
#endif

EXPORTED void multiply_one_panel(const Linear& op, int64_t panel, int64_t row, int64_t rows, const Linear*& rounded) {
#if defined(__AVX2__) && defined(HAS_INTEGERS)
    if (op.in_integers && (rows > MANY_INTEGER_ROWS ? PREFERS_INTEGERS : OWN_FORMAT != BFLOAT16)) {
        thread_local const InputBlock* blocks;
        const bool is_known = rounded && rounded->input == op.input && rounded->format == op.format;
        if (!is_known) blocks = rounded_inputs(op, row, rows), rounded = &op;
        return multiply_integer_panel<OWN_FORMAT>(op, panel, row, rows, blocks);
    }
#endif
    constexpr Format OTHER_FORMAT = OWN_FORMAT == FLOAT32 ? BFLOAT16 : OWN_FORMAT;
    auto product = op.format == OWN_FORMAT ? multiply_panel<OWN_FORMAT> : multiply_panel<OTHER_FORMAT>;
    product(op, panel, row, rows);
}
