// The primitives of Arm NEON with dot products. simd.h says what each does.
#pragma once

#include <arm_neon.h>

#include "vectors.h"

namespace tokenloom {

constexpr int REGISTERS = 32;
constexpr int WIDE_ZERO = 0;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Words nearest(Floats x) { return Words(vcvtnq_s32_f32(x)); }
INLINE Floats from_halves(const uint16_t* at) { return vcvt_f32_f16(load<float16x4_t>(at)); }
INLINE Words widen(const uint16_t* at) { return vmovl_u16(load<uint16x4_t>(at)); }

INLINE Words widen(const int8_t* at) {
    return Words(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(at))))));
}

INLINE void narrow(const Words* from, void* to) {
    for (int half = 0; half < 2; half++, from += 4) {
        const uint16x8_t low = vuzp1q_u16(uint16x8_t(from[0]), uint16x8_t(from[1]));
        const uint16x8_t high = vuzp1q_u16(uint16x8_t(from[2]), uint16x8_t(from[3]));
        store(static_cast<char*>(to) + 16 * half, vuzp1q_u8(uint8x16_t(low), uint8x16_t(high)));
    }
}

INLINE Words look_up(const uint8_t* table, Words codes) {
    return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

INLINE Words add_pairs(Words sums, Words a, Words b) {
    const auto x = int16x8_t(a), y = int16x8_t(b);
    const int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
    return sums + Words(vpaddq_s32(low, vmull_high_s16(x, y)));
}

template <bool WIDE>
struct Dot {
    static constexpr bool IN_HALVES = false;

    static INLINE Words add(Words sums, Words weights, Words activations) {
        return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(activations)));
    }
};

}  // namespace tokenloom
