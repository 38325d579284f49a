// The inner loops of attention: some queries meet one head's keys and values in a tile of cells.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "attention_plan.h"
#include "formats.h"

namespace tokenloom {

constexpr int MOST_HEAD_SIZE = 576;
constexpr int QUERY_ROWS = 6;  // that meet a tile at once
constexpr float NO_SCORE = -1e30F;

// One head of one token, with its softmax so far. Scores are in powers of two.
struct Query {
    Floats totals;  // of the weights, summed over the lanes at the end
    const float* q;
    float* out;  // the weighted sum of values
    float top;   // the score whose weight is 1
};

struct F16Cache {
    static INLINE Floats read(const char* row, int64_t at) {
        return from_halves(reinterpret_cast<const uint16_t*>(row) + at);
    }
};

struct Q8Cache {
    static INLINE Floats read(const char* row, int64_t at) {
        const Q8_0& block = reinterpret_cast<const Q8_0*>(row)[uint64_t(at) / 32];
        const Words twice = splat(block.scale * 0x10001U);
        const Floats scale = from_halves(reinterpret_cast<const uint16_t*>(&twice));
        return to_floats(widen(block.values + uint64_t(at) % 32)) * scale;
    }
};

// One head's keys or values in a tile's cells. Rows beyond the last cell repeat it.
struct CacheRows {
    const char* rows[TILE_CELLS];
    int64_t count, size, bytes;  // of cells, of a head's numbers, and of their bytes

    CacheRows(const Tensor& cache, const CellTile& tile, int64_t head)
        : count(tile.cell_count),
          size(cache.ne[0]),
          bytes(cache.type == Type::F16 ? size * 2 : size / 32 * int64_t(sizeof(Q8_0))) {
        const char* first = cache.row<char>(0, head, tile.stream);
        const char* row = first;
        for (int c = 0; c < round_up(count, LANES); c++) {
            if (c < count) row = first + tile.cells[c] * cache.nb[1];
            rows[c] = row;
        }
    }
};

// What one pass over a tile reads, and the keys of the pass after it.
struct TileRows {
    CacheRows keys, values, next_keys;

    // Called as a cell's key is read, so that memory is busy throughout and never flooded.
    INLINE void prefetch(int cell) const {
        for (int64_t at = 0; at < values.bytes; at += CACHE_LINE) {
            __builtin_prefetch(values.rows[cell] + at, 0, 2);
        }
        for (int64_t at = 0; cell < next_keys.count && at < keys.bytes; at += CACHE_LINE) {
            __builtin_prefetch(next_keys.rows[cell] + at, 0, 2);
        }
    }
};

using Scores = float[QUERY_ROWS][TILE_CELLS];

// How many vectors wide a tile of N rows can be, and still stay in registers.
template <int N>
constexpr int TILE_VECTORS = REGISTERS == 32 || N <= 2 ? 4 : 2;

// Calls `run.operator()<vectors>(first lane)` to cover `lanes`, with runs of V vectors if it can.
template <int V, class Run>
INLINE void in_runs(int64_t lanes, Run run) {
    int64_t at = 0;
    for (; at + (V - 1) * LANES < lanes; at += V * LANES) run.template operator()<V>(at);
    for (; at < lanes; at += LANES) run.template operator()<1>(at);
}

// For few queries: reads the cache as it is, and sums each product across its lanes.
template <class Cache>
struct DirectTile {
    const TileRows& tile;

    template <int N>
    INLINE void score(Query* const* queries, int cells, Scores& scores) const {
        // As many cells at once as have registers for their sums.
        constexpr int AT_ONCE = std::min<int>({std::bit_floor((REGISTERS - 4U) / N), LANES, 8});
        for (int first = 0; first < cells; first += LANES) {
            Floats dots[N][LANES];
            ROLLED for (int lane = 0; lane < LANES; lane += AT_ONCE) {
                const char* const* rows = tile.keys.rows + first + lane;
                for (int c = 0; c < AT_ONCE; c++) tile.prefetch(first + lane + c);
                Floats sums[N][AT_ONCE] = {};
                for (int64_t d = 0; d < tile.keys.size; d += LANES) {
                    UNROLLED for (int c = 0; c < AT_ONCE; c++) {
                        const Floats key = Cache::read(rows[c], d);
                        UNROLLED for (int n = 0; n < N; n++) {
                            sums[n][c] = fma(key, load<Floats>(queries[n]->q + d), sums[n][c]);
                        }
                    }
                }
                UNROLLED for (int n = 0; n < N; n++) {
                    UNROLLED for (int c = 0; c < AT_ONCE; c++) { dots[n][lane + c] = sums[n][c]; }
                }
            }
            for (int n = 0; n < N; n++) store(scores[n] + first, sum_each(dots[n]));
        }
    }

    INLINE Floats value(int64_t cell, int64_t d) const {
        return Cache::read(tile.values.rows[cell], d);
    }
};

// For many queries: converts the tile to floats once, with the keys transposed.
struct StagedTile {
    Floats *keys, *values;  // [key size][TILE_CELLS] and [TILE_CELLS][value size]
    int64_t key_size, value_size;

    template <class Cache>
    void fill(const TileRows& tile) const {
        const CacheRows &k = tile.keys, &v = tile.values;
        for (int first = 0; first < k.count; first += LANES) {
            for (int c = 0; c < LANES; c++) tile.prefetch(first + c);
            for (int64_t d = 0; d < key_size; d += LANES) {
                Floats square[LANES];
                UNROLLED for (int c = 0; c < LANES; c++) {
                    square[c] = Cache::read(k.rows[first + c], d);
                }
                transpose(square);
                Floats* to = keys + (d * TILE_CELLS + first) / LANES;
                UNROLLED for (int i = 0; i < LANES; i++) {
                    to[i * TILE_CELLS / LANES] = square[i];
                }
            }
        }
        Floats* to = values;
        for (int c = 0; c < v.count; c++) {
            for (int64_t d = 0; d < value_size; d += LANES) *to++ = Cache::read(v.rows[c], d);
        }
    }

    template <int N>
    INLINE void score(Query* const* queries, int cells, Scores& scores) const {
        const float* q[N];
        UNROLLED for (int n = 0; n < N; n++) { q[n] = queries[n]->q; }
        in_runs<TILE_VECTORS<N>>(cells, [&]<int V>(int64_t first) {
            const Floats* from = keys + first / LANES;
            Floats sums[N][V] = {};
            accumulate(sums, q, 0, key_size,
                       [&](int64_t d, int v) { return from[d * (TILE_CELLS / LANES) + v]; });
            UNROLLED for (int n = 0; n < N; n++) {
                UNROLLED for (int v = 0; v < V; v++) {
                    store(scores[n] + first + v * LANES, sums[n][v]);
                }
            }
        });
    }

    INLINE Floats value(int64_t cell, int64_t d) const {
        return load<Floats>(reinterpret_cast<const float*>(values) + cell * value_size + d);
    }
};

struct Softmax {
    float scale;  // from a product to a score, or with a cap, to the power of two in its tanh
    float cap;
    int64_t value_size;

    // Turns products into weights, and rescales what the query has so far if its top rises.
    INLINE void weigh(Query& query, float* scores, int cells) const {
        Floats tops = splat(query.top);
        for (int c = 0; c < cells; c += LANES) {
            Floats s = load<Floats>(scores + c) * scale;
            if (cap != 0) {
                const Floats power = exp2(-abs(s));
                const Floats size = (1.0F - power) / (1.0F + power) * cap;
                s = s < 0 ? -size : size;
            }
            if (c + LANES > cells) s = lane_numbers(Lanes{}) < cells - c ? s : splat(-INFINITY);
            store(scores + c, s);
            tops = max(tops, s);
        }
        raise_top(query, largest(tops));
        Floats totals = query.totals;
        for (int c = 0; c < cells; c += LANES) {
            const Floats weights = exp2(load<Floats>(scores + c) - query.top);
            store(scores + c, weights);
            totals += weights;
        }
        query.totals = totals;
    }

    INLINE void raise_top(Query& query, float top) const {
        if (top <= query.top) return;
        const Floats fade = exp2(splat(query.top - top));
        query.top = top;
        query.totals *= fade;
        for (int64_t d = 0; d < value_size; d += LANES) {
            store(query.out + d, load<Floats>(query.out + d) * fade);
        }
    }
};

template <int N, class Tile>
void add_values(const Tile& tile, Query* const* queries, const float (*weights)[TILE_CELLS],
                int begin, int end, int64_t size) {
    const float* rows[N];
    UNROLLED for (int n = 0; n < N; n++) { rows[n] = weights[n]; }
    in_runs<TILE_VECTORS<N>>(size, [&]<int V>(int64_t d) {
        Floats sums[N][V];
        UNROLLED for (int n = 0; n < N; n++) {
            UNROLLED for (int v = 0; v < V; v++) {
                sums[n][v] = load<Floats>(queries[n]->out + d + v * LANES);
            }
        }
        accumulate(sums, rows, begin, end,
                   [&](int64_t cell, int v) { return tile.value(cell, d + v * LANES); });
        UNROLLED for (int n = 0; n < N; n++) {
            UNROLLED for (int v = 0; v < V; v++) {
                store(queries[n]->out + d + v * LANES, sums[n][v]);
            }
        }
    });
}

// Query n sees the first `cells[n]` cells, and those numbers never fall. No value that it does
// not see is multiplied, even by zero, so another sequence's infinity cannot reach it.
template <int N, class Tile>
void attend(const Tile& tile, const Softmax& softmax, Query* const* queries, const int* cells) {
    alignas(CACHE_LINE) Scores scores;
    tile.template score<N>(queries, cells[N - 1], scores);
    for (int n = 0; n < N; n++) softmax.weigh(*queries[n], scores[n], cells[n]);
    add_values<N>(tile, queries, scores, 0, cells[0], softmax.value_size);
    for (int n = 1; n < N; n++) {
        if (cells[n] == cells[0]) continue;
        add_values<1>(tile, queries + n, scores + n, cells[0], cells[n], softmax.value_size);
    }
}

}  // namespace tokenloom
