// Vector arithmetic for every instruction set, over the few primitives that each provides:
//
//   fma, max, nearest   as their names say
//   from_halves, widen  load a vector's worth of narrower numbers
//   narrow              stores 32 integers as bytes
//   add_pairs           adds two products of 16-bit integers to each lane
//   look_up             replaces each byte by that entry of a table of 16
//   Dot<WIDE>::add      adds four products of bytes to each lane. WIDE weights use all 8 bits,
//                       and are stored plus WIDE_ZERO.
#pragma once

#include <array>
#include <utility>

#if defined(TOKENLOOM_NEON)
#include "neon.h"
#else
#include "x86.h"
#endif

namespace tokenloom {

constexpr int CACHE_LINE = 64;
using Lanes = std::make_integer_sequence<int, LANES>;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Calls `function.operator()<count>()`, so that a count from 1 to MOST becomes a constant.
template <int MOST, class Function>
INLINE void with_constant(int count, Function&& function) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_constant<MOST - 1>(count, function);
    }
    function.template operator()<MOST>();
}

template <int... LANE, class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, LANE...);
#else
    return __builtin_shuffle(a, b, Ints{LANE...});
#endif
}

template <int... LANE>
INLINE Ints lane_numbers(std::integer_sequence<int, LANE...>) {
    return Ints{LANE...};
}

template <int DISTANCE, class Vector, int... LANE>
INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, LANE...>) {
    return shuffle<(LANE ^ DISTANCE)...>(x, x);
}

// Combines all lanes into each. Lanes that are APART apart are not combined.
template <int APART = 0, int DISTANCE = LANES / 2, class Vector, class Combine>
INLINE Vector reduce(Vector x, Combine combine) {
    if constexpr (DISTANCE != APART) x = combine(x, swap_lanes<DISTANCE>(x, Lanes{}));
    if constexpr (DISTANCE > 1) x = reduce<APART, DISTANCE / 2>(x, combine);
    return x;
}

INLINE float largest(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return max(a, b); })[0];
}

template <int APART = 0, class Vector>
INLINE Vector sum_lanes(Vector x) {
    return reduce<APART>(x, [](Vector a, Vector b) { return a + b; });
}

// Trades the odd runs of DISTANCE lanes in `a` for the even ones in `b`.
template <int DISTANCE, int... LANE>
INLINE void trade(Floats& a, Floats& b, std::integer_sequence<int, LANE...>) {
    const Floats even = shuffle<(LANE & DISTANCE ? LANES + LANE - DISTANCE : LANE)...>(a, b);
    b = shuffle<(LANE & DISTANCE ? LANES + LANE : LANE + DISTANCE)...>(a, b);
    a = even;
}

template <int DISTANCE = LANES / 2>
INLINE void transpose(Floats (&x)[LANES]) {
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (!(i & DISTANCE)) trade<DISTANCE>(x[i], x[i + DISTANCE], Lanes{});
    }
    if constexpr (DISTANCE > 1) transpose<DISTANCE / 2>(x);
}

// Lane i of the result is the sum of x[i], which is overwritten.
template <int DISTANCE = LANES / 2>
INLINE Floats sum_each(Floats (&x)[LANES]) {
    UNROLLED for (int i = 0; i < DISTANCE; i++) {
        trade<DISTANCE>(x[i], x[i + DISTANCE], Lanes{});
        x[i] += x[i + DISTANCE];
    }
    if constexpr (DISTANCE > 1) return sum_each<DISTANCE / 2>(x);
    return x[0];
}

INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFFU); }

// Calls `visit(index, vector)` along a row. Beyond the row's end, the last vector has zeros.
template <class Visit>
INLINE void for_each_vector(const float* row, int64_t width, Visit visit) {
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES) visit(at, load<Floats>(row + at));
    if (at < width) {
        Floats rest{};
        std::memcpy(&rest, row + at, (width - at) * sizeof(float));
        visit(at, rest);
    }
}

// Two to the power x, for x up to 127, to 2 parts in 10 million. It is 1 at 0, and 0 below -126.5.
INLINE Floats exp2(Floats x) {
    constexpr float ROUNDER = 0x1.8p23F + 127;  // leaves a biased exponent in the low bits
    x = max(splat(-127.0F), x);
    const Floats rounded = x + ROUNDER;
    const Floats fraction = x - (rounded - ROUNDER);
    Floats power = splat(1.32647274e-3F);
    UNROLLED for (const float c :
                    {9.67151299e-3F, 5.55073358e-2F, 0.240222424F, 0.693147F, 1.0F}) {
        power = fma(power, fraction, splat(c));
    }
    return power * Floats(Words(rounded) << 23);
}

constexpr float LOG2_E = 1.44269504F;

// The one tile of floating-point products: sums[n][v] += a[n][k] * b(k, v), for each k in turn.
template <int N, int V, class Load>
INLINE void accumulate(Floats (&sums)[N][V], const float* const* a, int64_t begin, int64_t end,
                       Load b) {
    TWICE_UNROLLED for (int64_t k = begin; k < end; k++) {
        Floats factors[V];
        UNROLLED for (int v = 0; v < V; v++) { factors[v] = b(k, v); }
        UNROLLED for (int n = 0; n < N; n++) {
            const Floats x = splat(a[n][k]);
            UNROLLED for (int v = 0; v < V; v++) { sums[n][v] = fma(factors[v], x, sums[n][v]); }
        }
    }
}

}  // namespace tokenloom
