// Products of 16-bit integers, which x86 makes twice as fast as those of floats.
//
// Each row of weights or activations has one scale, which makes its Euclidean length at most the
// root of 2^31. By Cauchy and Schwarz, a whole sum then fits 32 bits, so rows need no blocks.
#pragma once

#include <cmath>

#include "tile.h"

namespace tokenloom {

constexpr float SHORTS_LENGTH = 46000;  // leaves room for the rounding of 400,000 values
constexpr int PAIRS_RUN = 8;            // between two steps of the prefetcher

using Shorts = int16_t __attribute__((vector_size(2 * LANES)));

constexpr int64_t padded_width(int64_t width) { return round_up(width, 2 * PAIRS_RUN); }

// Writes `padded_width(width)` integers, and returns what one of their steps stands for.
inline float round_to_shorts(const float* x, int64_t width, int16_t* to) {
    Floats squares{}, tops{};
    for_each_vector(x, width, [&](int64_t, Floats values) {
        squares = fma(values, values, squares);
        tops = max(tops, abs(values));
    });
    const float length = std::sqrt(sum_lanes(squares)[0]);
    const float step = std::max(length / SHORTS_LENGTH, largest(tops) / INT16_MAX);
    const float inverse = step > 0 ? 1 / step : 0;
    for_each_vector(x, width, [&](int64_t at, Floats values) {
        store(to + at, __builtin_convertvector(Ints(nearest(values * inverse)), Shorts));
    });
    std::fill(to + round_up(width, LANES), to + padded_width(width), 0);
    return step;
}

// A panel is its rows' steps, and then their integers in pairs. Activations are their integers,
// and then their step.
template <int N>
void shorts_tile(const char* panel, int64_t width, const Row* rows, Columns columns,
                 Prefetcher& prefetcher) {
    const int64_t pairs = padded_width(width) / 2;
    const uint32_t* x[N];
    UNROLLED for (int n = 0; n < N; n++) { x[n] = static_cast<const uint32_t*>(rows[n].x); }
    const char* weights = panel + PANEL * sizeof(float);
    Prefetcher ahead = prefetcher;
    Words sums[N][VECTORS] = {};
    for (int64_t run = 0; run < pairs; run += PAIRS_RUN) {
        ahead.step();
        UNROLLED for (int64_t k = run; k < run + PAIRS_RUN; k++) {
            Words w[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                w[v] = load<Words>(weights + (k * VECTORS + v) * sizeof(Words));
            }
            UNROLLED for (int n = 0; n < N; n++) {
                const Words pair = splat(load<uint32_t>(x[n] + k));
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    sums[n][v] = add_pairs(sums[n][v], w[v], pair);
                }
            }
        }
    }
    prefetcher = ahead;
    Floats results[N][VECTORS];
    UNROLLED for (int n = 0; n < N; n++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const Floats steps = load<Floats>(panel + v * sizeof(Floats));
            results[n][v] = to_floats(sums[n][v]) * steps * load<float>(x[n] + pairs);
        }
    }
    columns.write(rows, results);
}

}  // namespace tokenloom
