// The primitives of AVX2, AVX-VNNI and AVX-512 VNNI. simd.h says what each does.
#pragma once

#include <immintrin.h>

#include "vectors.h"

namespace tokenloom {

#if defined(TOKENLOOM_AVX512)

constexpr int REGISTERS = 32;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Words nearest(Floats x) { return Words(_mm512_cvtps_epi32(x)); }
INLINE Floats from_halves(const uint16_t* at) { return _mm512_cvtph_ps(load<__m256i>(at)); }
INLINE Words widen(const uint16_t* at) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(at))); }
INLINE Words widen(const int8_t* at) { return Words(_mm512_cvtepi8_epi32(load<__m128i>(at))); }

INLINE void narrow(const Words* from, void* to) {
    store(to, _mm512_cvtepi32_epi8(__m512i(from[0])));
    store(static_cast<char*>(to) + 16, _mm512_cvtepi32_epi8(__m512i(from[1])));
}

INLINE Words look_up(const uint8_t* table, Words codes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}

#else

constexpr int REGISTERS = 16;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Words nearest(Floats x) { return Words(_mm256_cvtps_epi32(x)); }
INLINE Floats from_halves(const uint16_t* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }
INLINE Words widen(const uint16_t* at) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(at))); }

INLINE Words widen(const int8_t* at) {
    return Words(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(at))));
}

INLINE void narrow(const Words* from, void* to) {
    const __m256i low = _mm256_packs_epi32(__m256i(from[0]), __m256i(from[1]));
    const __m256i high = _mm256_packs_epi32(__m256i(from[2]), __m256i(from[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

INLINE Words look_up(const uint8_t* table, Words codes) {
    const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return Words(_mm256_shuffle_epi8(both, __m256i(codes)));
}

#endif

#if defined(TOKENLOOM_AVX2)

constexpr int WIDE_ZERO = 0;

INLINE Words add_pairs(Words sums, Words a, Words b) {
    sums += Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sums));  // or the compiler reorders the additions, and spills
    return sums;
}

// With no instruction for four products, small weights are summed as two 16-bit halves.
template <bool WIDE>
struct Dot {
    static constexpr bool IN_HALVES = !WIDE;

    static INLINE Words add(Words sums, Words weights, Words activations) {
        const auto w = __m256i(weights), a = __m256i(activations);
        if constexpr (WIDE) {
            // One factor must be unsigned, and a biased weight would saturate.
            sums += join(Words(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w))));
        } else {
            sums = Words(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(w, a)));
        }
        asm("" : "+x"(sums));  // or the compiler reorders the additions, and spills
        return sums;
    }

    // Adds each lane's halves, each times its half of `factors`.
    static INLINE Words join(Words halves, Words factors = splat(0x10001U)) {
        return Words(_mm256_madd_epi16(__m256i(halves), __m256i(factors)));
    }
};

#else

constexpr int WIDE_ZERO = 128;  // the weight is the unsigned factor

INLINE Words add_pairs(Words sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    sums = vpdpwssd(sums, a, b);  // the tests define it, where a CPU lacks it
#endif
    return sums;
}

template <bool WIDE>
struct Dot {
    static constexpr bool IN_HALVES = false;

    // GCC 12 copies registers around the intrinsics.
    static INLINE Words add(Words sums, Words weights, Words activations) {
#if defined(__AVX512VNNI__)
        asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
#elif defined(__AVXVNNI__)
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(activations));
#else
        sums = vpdpbusd(sums, weights, activations);  // the tests define it, where a CPU lacks it
#endif
        return sums;
    }
};

#endif

}  // namespace tokenloom
