// LoRA inside our products, so that the rows of one step can each have their own adapters.
#pragma once

#include "ggml.h"

namespace tokenloom {

constexpr int STRIP = 16;  // both factors are cut into strips of so many outputs

// What one adapter adds to one matrix, as two factors of 16-bit floats. worker/kernels/lora.py
// makes these structures.
struct Delta {
    const uint16_t* down;  // [rank / STRIP][width][STRIP]
    const uint16_t* up;    // [height / STRIP, rounded up][rank][STRIP]
    int32_t rank;          // a multiple of STRIP, or 0 if the adapter leaves the matrix alone
    float scale;
};

// The rows that have one adapter at one scale.
struct AdaptedRows {
    const Delta* deltas;  // one for each of the step's `names`
    const int32_t* rows;
    int32_t count;
    float scale;
};

// A step's products have a row for each token, or near the end, for each token that has logits.
struct RowLayout {
    int64_t rows, group_count;
    const AdaptedRows* groups;
};

struct AdaptedStep {
    const char* const* names;  // of the matrices that any adapter changes, sorted
    int64_t name_count;
    RowLayout layouts[2];
    float* scratch;  // for `most_rank` numbers of each row of each group
    int64_t most_rank;
    uint8_t* outcomes;  // for each of `names`, the `Outcome`s of its products
};

enum Outcome : uint8_t { ADAPTED = 1, ROWS_ARE_NOT_TOKENS = 2 };

// Adds the adapters' part to a dense product, which each thread has done its share of.
void add_adapters(const AdaptedStep& step, const ComputeParams& params, const Tensor& node);

}  // namespace tokenloom
