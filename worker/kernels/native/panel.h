// Our layout of quantised weights.
//
// A matrix is cut into panels of PANEL output rows, and a vector holds four weights of each of
// LANES rows. So no sum crosses lanes, and a result does not depend on the rest of the batch.
#pragma once

#include "formats.h"

namespace tokenloom {

constexpr int VECTORS = 2;
constexpr int PANEL = VECTORS * LANES;

// One block of each of a panel's rows.
template <Format F>
struct PanelBlock {
    // Codes of 8 bits take a plane each. Smaller ones are paired as nibbles, and a group's last
    // plane holds the bits that are left over.
    static constexpr int PLANES = F.steps * F.bits / 8;
    static constexpr int HIGH_BITS = F.bits == 8 ? 0 : F.bits - 4;
    static constexpr int GROUP_SCALES = F.groups > 1 ? F.groups : 0;

    uint32_t planes[F.groups][PLANES][PANEL];
    struct Scales {
        std::conditional_t<F.has_exponent, int8_t, uint16_t> block[1 + F.has_mins][PANEL];
        int8_t group[GROUP_SCALES * (1 + F.has_mins)][PANEL];  // the mins follow the scales
    } scales;

    void set_row(int row, const Unpacked& from) {
        scales.block[0][row] = from.scale;
        if constexpr (F.has_mins) scales.block[1][row] = from.min;
        for (int g = 0; g < F.groups; g++) {
            if constexpr (GROUP_SCALES > 0) scales.group[g][row] = from.group_scales[g];
            if constexpr (F.has_mins) scales.group[GROUP_SCALES + g][row] = from.group_mins[g];
            uint32_t words[PLANES] = {};
            UNROLLED for (int step = 0; step < F.steps; step++) {
                const auto codes = load<uint32_t>(from.codes + g * F.group + 4 * step);
                if constexpr (F.bits == 8) {
                    words[step] = codes;
                } else {
                    words[step / 2] |= (codes & 0x0F0F0F0FU) << step % 2 * 4;
                    words[PLANES - 1] |= (codes >> 4 & 0x0F0F0F0FU) << step * HIGH_BITS;
                }
            }
            UNROLLED for (int plane = 0; plane < PLANES; plane++) {
                planes[g][plane][row] = words[plane];
            }
        }
    }

    // Four bytes for each row: its weights' values, plus the format's zero.
    INLINE Words values(int g, int step, int v) const {
        if constexpr (F.bits == 8) return load<Words>(&planes[g][step][v * LANES]);
        Words codes = load<Words>(&planes[g][step / 2][v * LANES]) >> step % 2 * 4 & 0x0F0F0F0FU;
        if constexpr (HIGH_BITS > 0) {
            const auto high = load<Words>(&planes[g][PLANES - 1][v * LANES]);
            const int shift = step * HIGH_BITS - 4;
            constexpr uint32_t MASK = ((1U << HIGH_BITS) - 1) * 0x10101010U;
            codes |= (shift < 0 ? high << -shift : high >> shift) & MASK;
        }
        if constexpr (F.table == Table::NONE) return codes;
        return look_up(F.table == Table::IQ4 ? IQ4_TABLE.data() : FP4_TABLE.data(), codes);
    }

    INLINE Floats scale(int v) const {
        if constexpr (F.has_exponent) {
            return Floats((widen(&scales.block[0][v * LANES]) & 255U) << 23) * 0.5F;
        } else {
            return from_halves(&scales.block[0][v * LANES]);
        }
    }

    INLINE Floats min(int v) const { return from_halves(&scales.block[1][v * LANES]); }
    INLINE Words group_scale(int g, int v) const { return widen(&scales.group[g][v * LANES]); }
    INLINE Floats group_min(int g, int v) const {
        return to_floats(group_scale(GROUP_SCALES + g, v));
    }

    void get_row(int row, float* to) const {
        const int v = row / LANES, lane = row % LANES;
        for (int g = 0; g < F.groups; g++) {
            float factor = scale(v)[lane], offset = 0;
            if constexpr (GROUP_SCALES > 0) factor *= to_floats(group_scale(g, v))[lane];
            if constexpr (F.has_mins) offset = min(v)[lane] * group_min(g, v)[lane];
            for (int step = 0; step < F.steps; step++) {
                const uint32_t four = values(g, step, v)[lane];
                for (int i = 0; i < 4; i++) {
                    *to++ = factor * float(int8_t((four >> 8 * i) - F.zero)) - offset;
                }
            }
        }
    }
};

// The same weights with a byte each, which many rows can then use without unpacking them again.
constexpr Format expanded(Format format) {
    format.bits = 8;
    format.table = Table::NONE;
    return format;
}

template <Format F>
INLINE void expand(const PanelBlock<F>& from, PanelBlock<expanded(F)>& to) {
    ROLLED for (int g = 0; g < F.groups; g++) {
        UNROLLED for (int step = 0; step < F.steps; step++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                store(&to.planes[g][step][v * LANES], from.values(g, step, v));
            }
        }
    }
    std::memcpy(&to.scales, &from.scales, sizeof from.scales);
}

}  // namespace tokenloom
