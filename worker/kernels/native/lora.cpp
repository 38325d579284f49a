#include "lora.h"

#include <algorithm>

#include "simd.h"

namespace tokenloom {
namespace {

constexpr int STRIP_VECTORS = STRIP / LANES;
constexpr int LORA_ROWS = LANES == 16 ? 8 : 6;

// A few rows that have one adapter, and where their products with its first factor are kept.
struct LoraTile {
    const Delta& delta;
    const int32_t* rows;
    int count;
    float scale;
    float* reduced;
};

template <class Visit>
INLINE void for_each_lora_tile(const AdaptedStep& step, const RowLayout& layout, int64_t matrix,
                               Visit visit) {
    float* scratch = step.scratch;
    for (const AdaptedRows* group = layout.groups; group < layout.groups + layout.group_count;
         group++) {
        const Delta& delta = group->deltas[matrix];
        for (int first = 0; delta.rank && first < group->count; first += LORA_ROWS) {
            const int count = std::min(LORA_ROWS, group->count - first);
            visit(LoraTile{delta, group->rows + first, count, delta.scale * group->scale, scratch});
            scratch += count * step.most_rank;
        }
    }
}

template <int N>
INLINE void strip_product(Floats (&sums)[N][STRIP_VECTORS], const float* const* x, int64_t width,
                          const uint16_t* strip) {
    accumulate(sums, x, 0, width,
               [&](int64_t k, int v) { return from_halves(strip + k * STRIP + v * LANES); });
}

template <int N>
void reduce_rows(const LoraTile& tile, const Tensor& x) {
    const float* rows[N];
    UNROLLED for (int n = 0; n < N; n++) { rows[n] = x.flat_row<float>(tile.rows[n]); }
    for (int64_t first = 0; first < tile.delta.rank; first += STRIP) {
        Floats sums[N][STRIP_VECTORS] = {};
        strip_product(sums, rows, x.ne[0], tile.delta.down + first * x.ne[0]);
        UNROLLED for (int n = 0; n < N; n++) {
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                store(tile.reduced + n * tile.delta.rank + first + v * LANES,
                      sums[n][v] * tile.scale);
            }
        }
    }
}

// Adds to the result's columns from `begin`, which is a multiple of STRIP, to `end`.
template <int N>
void expand_rows(const LoraTile& tile, const Tensor& node, int64_t begin, int64_t end) {
    const float* reduced[N];
    float* out[N];
    UNROLLED for (int n = 0; n < N; n++) {
        reduced[n] = tile.reduced + n * tile.delta.rank;
        out[n] = node.flat_row<float>(tile.rows[n]);
    }
    for (int64_t first = begin; first < end; first += STRIP) {
        Floats sums[N][STRIP_VECTORS] = {};
        strip_product(sums, reduced, tile.delta.rank, tile.delta.up + first * tile.delta.rank);
        UNROLLED for (int n = 0; n < N; n++) {
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                float* to = out[n] + first + v * LANES;
                const int64_t left = end - first - v * LANES;
                const Floats sum = sums[n][v];
                if (left >= LANES) store(to, load<Floats>(to) + sum);
                for (int lane = 0; left < LANES && lane < left; lane++) to[lane] += sum[lane];
            }
        }
    }
}

}  // namespace

void add_adapters(const AdaptedStep& step, const ComputeParams& params, const Tensor& node) {
    const char* name = node.src[0]->name;
    const auto* const names_end = step.names + step.name_count;
    const auto* const found = std::partition_point(
        step.names, names_end, [&](const char* other) { return std::strcmp(other, name) < 0; });
    if (found == names_end || std::strcmp(*found, name) != 0) return;
    const int64_t matrix = found - step.names, strips = divide_up(node.ne[0], STRIP);
    const RowLayout& layout = step.layouts[node.rows() != step.layouts[0].rows];
    const bool fits = node.rows() == layout.rows;
    if (params.ith == 0) step.outcomes[matrix] |= fits ? ADAPTED : ROWS_ARE_NOT_TOKENS;
    if (!fits) return;

    int turn = 0;
    for_each_lora_tile(step, layout, matrix, [&](const LoraTile& tile) {
        if (turn++ % params.nth != params.ith) return;
        with_constant<LORA_ROWS>(tile.count, [&]<int N>() { reduce_rows<N>(tile, *node.src[1]); });
    });
    ggml.barrier(params.threadpool);
    const int64_t begin = strips * params.ith / params.nth * STRIP;
    const int64_t end = std::min(node.ne[0], strips * (params.ith + 1) / params.nth * STRIP);
    for_each_lora_tile(step, layout, matrix, [&](const LoraTile& tile) {
        with_constant<LORA_ROWS>(tile.count,
                                 [&]<int N>() { expand_rows<N>(tile, node, begin, end); });
    });
}

}  // namespace tokenloom
