// The inner loops of a matrix product: a few rows of activations times one panel of weights.
#pragma once

#include <algorithm>

#include "panel.h"

namespace tokenloom {

// Walks through the next panel, so that memory is read while this one is multiplied.
struct Prefetcher {
    const char* next;
    int64_t stride;  // for each step; spread thinly, the loads never wait for a free buffer

    INLINE void step() {
        if (stride <= 2 * CACHE_LINE) {
            __builtin_prefetch(next, 0, 2);
            __builtin_prefetch(next + stride / 2, 0, 2);
        } else {
            for (int64_t at = 0; at < stride; at += CACHE_LINE) __builtin_prefetch(next + at, 0, 2);
        }
        next += stride;
    }
};

// A block of one row's activations, rounded to bytes with one scale, as ggml rounds them.
template <Format F>
struct Activations {
    uint32_t steps[F.block / 4];
    uint32_t starts[F.zero ? F.groups : 0];  // of a group's sums, which cancel the weights' zero
    float sums[F.has_mins ? F.groups : 0];
    float scale;

    INLINE void set(const float* x) {
        Floats tops = {};
        UNROLLED for (int i = 0; i < F.block; i += LANES) {
            tops = max(tops, abs(load<Floats>(x + i)));
        }
        const float top = largest(tops), inverse = top > 1e-30F ? 127 / top : 0;
        scale = top * (1.0F / 127);
        for (int i = 0; i < F.block; i += 32) {
            Words rounded[32 / LANES];
            UNROLLED for (int v = 0; v < 32 / LANES; v++) {
                rounded[v] = nearest(load<Floats>(x + i + v * LANES) * inverse);
            }
            narrow(rounded, steps + i / 4);
            UNROLLED for (int at = 0; at < 32; at += F.group) {
                Words total = {};
                UNROLLED for (int v = 0; v < F.group / LANES; v++) {
                    total += rounded[at / LANES + v];
                }
                set_sum((i + at) / F.group, total);
            }
        }
    }

    INLINE void set_sum(int g, Words total) {
        if constexpr (F.has_mins) {
            sums[g] = float(int32_t(sum_lanes(total)[0]));
        } else if constexpr (F.zero != 0 && Dot<F.is_wide>::IN_HALVES) {
            const Words halves = sum_lanes<2>(total) * uint32_t(-F.zero);
            starts[g] = (halves[0] & 0xFFFFU) | halves[2] << 16;
        } else if constexpr (F.zero != 0) {
            starts[g] = sum_lanes(total)[0] * uint32_t(-F.zero);
        }
    }
};

// Sums the products of steps `first` to `first + STEPS` of a group.
template <Format F, int STEPS, int N, class Block>
INLINE void dot_products(Words (&dots)[N][VECTORS], const Block& w,
                         const Activations<F>* const (&x)[N], int64_t b, int g, int first) {
    UNROLLED for (int n = 0; n < N; n++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if constexpr (F.zero != 0) dots[n][v] = splat(x[n][b].starts[g]);
            else dots[n][v] = Words{};
        }
    }
    UNROLLED for (int step = first; step < first + STEPS; step++) {
        Words weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) { weights[v] = w.values(g, step, v); }
        UNROLLED for (int n = 0; n < N; n++) {
            const Words four = splat(x[n][b].steps[g * F.steps + step]);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                dots[n][v] = Dot<F.is_wide>::add(dots[n][v], weights[v], four);
            }
        }
    }
}

// A block's products with each row, times the group scales but not yet the block's.
template <Format F, int N, class Block>
INLINE void block_products(Floats (&products)[N][VECTORS], const Block& w,
                           const Activations<F>* const (&x)[N], int64_t b, Prefetcher& ahead) {
    using D = Dot<F.is_wide>;
    // Sixteen products must fit in a half. Only 5 bits with no zero to centre them do not.
    constexpr int STEPS = D::IN_HALVES && F.bits > 4 && F.zero == 0 ? 4 : F.steps;
    Words dots[N][VECTORS], whole[N][VECTORS] = {};
    ROLLED for (int g = 0; g < F.groups; g++) {
        ahead.step();
        UNROLLED for (int first = 0; first < F.steps; first += STEPS) {
            dot_products<F, STEPS>(dots, w, x, b, g, first);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Words scale = splat(1U);
                if constexpr (F.groups > 1) scale = w.group_scale(g, v);
                UNROLLED for (int n = 0; n < N; n++) {
                    if constexpr (D::IN_HALVES) {
                        whole[n][v] += D::join(dots[n][v], (scale & 0xFFFFU) | scale << 16);
                    } else if constexpr (F.groups > 1) {
                        products[n][v] =
                            fma(to_floats(dots[n][v]), to_floats(scale), products[n][v]);
                    } else {
                        products[n][v] = to_floats(dots[n][v]);
                    }
                }
            }
        }
    }
    if constexpr (D::IN_HALVES) {
        UNROLLED for (int n = 0; n < N; n++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                products[n][v] = to_floats(whole[n][v]);
            }
        }
    }
}

// One row of a product: where its activations are, and where its results go.
struct Row {
    const void* x;
    float* out;
};

// Where a tile's results go in each row. A matrix's last panel may have fewer than PANEL.
struct Columns {
    int64_t first, count;

    template <int N>
    INLINE void write(const Row* rows, const Floats (&sums)[N][VECTORS]) const {
        UNROLLED for (int n = 0; n < N; n++) {
            float last[PANEL];
            float* to = count == PANEL ? rows[n].out + first : last;
            UNROLLED for (int v = 0; v < VECTORS; v++) { store(to + v * LANES, sums[n][v]); }
            if (count < PANEL) std::copy_n(last, count, rows[n].out + first);
        }
    }
};

// The one tile of quantised products. `Block` is the format's PanelBlock, or its expansion.
template <Format F, int N, class Block>
void quantised_tile(const Block* panel, int64_t blocks, const Row* rows, Columns columns,
                    Prefetcher& prefetcher) {
    const Activations<F>* x[N];
    UNROLLED for (int n = 0; n < N; n++) { x[n] = static_cast<const Activations<F>*>(rows[n].x); }
    Prefetcher ahead = prefetcher;
    Floats sums[N][VECTORS] = {};
    for (int64_t b = 0; b < blocks; b++) {
        const Block& w = panel[b];
        Floats products[N][VECTORS] = {};
        block_products<F>(products, w, x, b, ahead);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const Floats scale = w.scale(v);
            UNROLLED for (int n = 0; n < N; n++) {
                sums[n][v] = fma(products[n][v], scale * x[n][b].scale, sums[n][v]);
            }
        }
        if constexpr (F.has_mins) {
            const float* group_sums[N];
            UNROLLED for (int n = 0; n < N; n++) { group_sums[n] = x[n][b].sums; }
            Floats mins[N][VECTORS] = {};
            accumulate(mins, group_sums, 0, F.groups,
                       [&](int64_t g, int v) { return w.group_min(int(g), v); });
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const Floats min = -w.min(v);
                UNROLLED for (int n = 0; n < N; n++) {
                    sums[n][v] = fma(mins[n][v], min * x[n][b].scale, sums[n][v]);
                }
            }
        }
    }
    prefetcher = ahead;
    columns.write(rows, sums);
}

constexpr int HALF_RUN = 16;  // columns of 16-bit weights between two steps of the prefetcher

// For 16-bit weights, whose panel holds PANEL of them for each column. Activations stay as floats.
template <class Half, int N>
void half_tile(const uint16_t* panel, int64_t width, const Row* rows, Columns columns,
               Prefetcher& prefetcher) {
    const float* x[N];
    UNROLLED for (int n = 0; n < N; n++) { x[n] = static_cast<const float*>(rows[n].x); }
    Prefetcher ahead = prefetcher;
    Floats sums[N][VECTORS] = {};
    for (int64_t k = 0; k < width; k += HALF_RUN) {
        ahead.step();
        accumulate(sums, x, k, std::min(width, k + HALF_RUN), [&](int64_t column, int v) {
            return Half::read(panel + column * PANEL + v * LANES);
        });
    }
    prefetcher = ahead;
    columns.write(rows, sums);
}

}  // namespace tokenloom
