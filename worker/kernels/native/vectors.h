// The vector types of the instruction set that this library is being built for.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define TWICE_UNROLLED _Pragma("GCC unroll 2")
#define ROLLED _Pragma("GCC unroll 1")

namespace tokenloom {

#if defined(TOKENLOOM_AVX512)
constexpr int LANES = 16;
#elif defined(TOKENLOOM_NEON)
constexpr int LANES = 4;
#else
constexpr int LANES = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));  // sums that may wrap round

template <class T>
INLINE T load(const void* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* at, T value) {
    std::memcpy(at, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat(uint32_t x) { return x + Words{}; }
INLINE Floats to_floats(Words x) { return __builtin_convertvector(Ints(x), Floats); }

}  // namespace tokenloom
