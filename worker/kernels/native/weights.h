// What a matrix product needs to know about one type of weights.
#pragma once

#include "ggml.h"

namespace tokenloom {

struct Row;
struct Columns;

// `width` is always the number of weights in a row.
struct WeightType {
    virtual size_t panel_bytes(int64_t width) const = 0;
    // Lays out `count` rows from the file as one panel.
    virtual void pack(const char* rows, int count, int64_t width, void* panel) const = 0;
    virtual void get_row(const void* panel, int row, int64_t width, float* to) const = 0;

    // Of a row of activations, once prepared. It is 0 if they are used as they are.
    virtual size_t activation_bytes(int64_t width) const = 0;
    virtual void prepare(const float* x, int64_t width, void* to) const = 0;

    virtual size_t scratch_bytes(int64_t width) const = 0;
    // Multiplies rows by a panel, and meanwhile fetches the panel `next`.
    virtual void multiply(const void* panel, const void* next, int64_t width, const Row* rows,
                          int count, Columns columns, void* scratch) const = 0;

   protected:
    ~WeightType() = default;
};

// Null for a type that we have no kernel for.
const WeightType* weight_type(Type type, bool rounds_halves);

}  // namespace tokenloom
