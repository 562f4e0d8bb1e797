// A product with a packed weight (packed_weight.py), as kernels.cpp hands it to products.cpp.
#pragma once
#include "vectors.h"

constexpr int PANEL = 32;  // outputs whose weights lie side by side
constexpr int BLOCK = 32;  // inputs; a group that shares a scale is a whole number of these

enum Format : int64_t { FLOAT32, BFLOAT16, FP8, INT8, UINT4, INT16 };  // INT16 is only for widened codes
constexpr int BITS[] = {32, 16, 8, 8, 4, 16};

struct Linear {  // output = input @ weight.T + bias, added to what is there if `accumulate`
    const float* input;
    const uint32_t* words;
    const void* scales;
    const int8_t* zeros;
    const float* bias;
    float* output;
    Format format;
    int64_t rows, inputs, outputs, depth, group_size, groups, has_float_scales, in_integers, accumulate;
};

// One panel of a product, for some rows. `rounded` is the product whose inputs this thread rounded last.
typedef void MultiplyPanel(const Linear& op, int64_t panel, int64_t row, int64_t rows, const Linear*& rounded);
