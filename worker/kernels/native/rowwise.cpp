#include "rowwise.h"

#include <bit>
#include <cmath>

#include "simd.h"

namespace tokenloom {
namespace {

// Writes `change(vector)` of each vector of a row, which may be the row that it reads.
template <class Change>
INLINE void map_row(const float* x, int64_t width, float* to, Change change) {
    for_each_vector(x, width, [&](int64_t at, Floats values) {
        values = change(values);
        if (at + LANES <= width) store(to + at, values);
        else std::memcpy(to + at, &values, (width - at) * sizeof(float));
    });
}

// The tanh form, as ggml has it, written with the logistic function.
void gelu(const float* x, int64_t width, float* to) {
    constexpr float LINEAR = -2 * 0.7978845608F * LOG2_E, CUBIC = LINEAR * 0.044715F;
    map_row(x, width, to, [](Floats values) {
        const Floats power = values * fma(values * values, splat(CUBIC), splat(LINEAR));
        return values / (1.0F + exp2(-max(-power, splat(-126.0F))));
    });
}

void layer_norm(const float* x, int64_t width, float* to, float epsilon) {
    Floats sums{}, squares{};
    for_each_vector(x, width, [&](int64_t, Floats values) { sums += values; });
    const float mean = sum_lanes(sums)[0] / float(width);
    for_each_vector(x, width, [&](int64_t at, Floats values) {
        values = lane_numbers(Lanes{}) < int(width - at) ? values - mean : Floats{};
        squares = fma(values, values, squares);
    });
    const float scale = 1 / std::sqrt(sum_lanes(squares)[0] / float(width) + epsilon);
    map_row(x, width, to, [&](Floats values) { return (values - mean) * scale; });
}

}  // namespace

bool Rowwise::handles(const Tensor& node) {
    const bool is_gelu = node.op == ggml.unary && node.op_params[0] == UNARY_GELU;
    if (!is_gelu && node.op != ggml.norm) return false;
    const auto has_rows = [](const Tensor& t) { return t.type == Type::F32 && t.nb[0] == 4; };
    return has_rows(node) && has_rows(*node.src[0]);
}

bool Rowwise::compute_forward(ComputeParams* params, Tensor* node) {
    const int64_t rows = node->rows(), width = node->ne[0];
    for (int64_t r = rows * params->ith / params->nth; r < rows * (params->ith + 1) / params->nth;
         r++) {
        const float* x = node->src[0]->flat_row<float>(r);
        float* to = node->flat_row<float>(r);
        if (node->op == ggml.unary) gelu(x, width, to);
        else layer_norm(x, width, to, std::bit_cast<float>(node->op_params[0]));
    }
    return true;
}

}  // namespace tokenloom
