// The AVX-512 and VNNI instructions that the kernels use, spelled out lane by lane as Intel's
// manual defines them. It is included first where the CPU has only AVX2.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

template <class Lane, class Vector>
Lane lane(const Vector& vector, int index) {
    Lane value;
    std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value,
                sizeof value);
    return value;
}

template <class Vector, class Lane, class Function>
Vector each(Function function) {
    Lane lanes[sizeof(Vector) / sizeof(Lane)];
    for (int i = 0; i < int(sizeof(Vector) / sizeof(Lane)); i++) lanes[i] = Lane(function(i));
    Vector vector;
    std::memcpy(&vector, lanes, sizeof vector);
    return vector;
}

}  // namespace emulated

#define EMULATE(Vector, Lane, expression) \
    emulated::each<Vector, Lane>([&](int i) { return expression; })
#define LANE(Lane, vector, index) emulated::lane<Lane>(vector, index)

#define _mm512_fmadd_ps(a, b, c) EMULATE(__m512, float, std::fma((a)[i], (b)[i], (c)[i]))
#define _mm512_max_ps(a, b) EMULATE(__m512, float, (a)[i] > (b)[i] ? (a)[i] : (b)[i])
#define _mm512_cvtps_epi32(a) EMULATE(__m512i, int32_t, _mm_cvtss_si32(_mm_set_ss((a)[i])))
#define _mm512_cvtph_ps(a) EMULATE(__m512, float, _cvtsh_ss(LANE(uint16_t, a, i)))
#define _mm512_cvtepu16_epi32(a) EMULATE(__m512i, int32_t, LANE(uint16_t, a, i))
#define _mm512_cvtepi8_epi32(a) EMULATE(__m512i, int32_t, LANE(int8_t, a, i))
#define _mm512_cvtepi32_epi8(a) EMULATE(__m128i, int8_t, LANE(int32_t, a, i))
#define _mm512_broadcast_i32x4(a) EMULATE(__m512i, int32_t, LANE(int32_t, a, i % 4))
#define _mm512_shuffle_epi8(a, b) emulated::shuffle(a, b)

namespace emulated {

inline __m512i shuffle(const __m512i& table, const __m512i& indexes) {
    return each<__m512i, int8_t>([&](int i) {
        const auto index = lane<int8_t>(indexes, i);
        return index < 0 ? 0 : lane<int8_t>(table, i / 16 * 16 + index % 16);
    });
}

}  // namespace emulated

template <class Vector>
[[gnu::noinline]] Vector vpdpbusd(const Vector& sums, const Vector& a, const Vector& b) {
    return emulated::each<Vector, uint32_t>([&](int i) {
        uint32_t sum = sums[i];
        for (int k = 4 * i; k < 4 * i + 4; k++) sum += LANE(uint8_t, a, k) * LANE(int8_t, b, k);
        return sum;
    });
}

template <class Vector>
[[gnu::noinline]] Vector vpdpwssd(const Vector& sums, const Vector& a, const Vector& b) {
    return emulated::each<Vector, uint32_t>([&](int i) {
        uint32_t sum = sums[i];
        for (int k = 2 * i; k < 2 * i + 2; k++) sum += LANE(int16_t, a, k) * LANE(int16_t, b, k);
        return sum;
    });
}
