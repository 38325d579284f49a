// GGUF's quantised blocks, each with an unpacker into one common form.
#pragma once

#include "simd.h"

namespace tokenloom {

enum class Table { NONE, IQ4, FP4 };

// A weight is scale * group scale * (table[code] - zero) - min * group min.
struct Format {
    int block;  // weights that share a scale
    int group;  // weights that share a group scale, if that is fewer
    int bits;   // of a code
    int zero = 0;
    bool is_wide = false;  // its values need all 8 bits
    bool has_mins = false;
    bool has_exponent = false;  // the scale is a power of two in a byte, and not a half
    Table table = Table::NONE;

    int groups = block / group;
    int steps = group / 4;  // a step is four weights of each row
};

struct Unpacked {
    uint8_t codes[256];
    int8_t group_scales[16], group_mins[8];
    uint16_t scale, min;
};

constexpr std::array<uint8_t, 16> biased(std::array<int, 16> values, int zero) {
    std::array<uint8_t, 16> table{};
    for (int code = 0; code < 16; code++) table[code] = uint8_t(values[code] + zero);
    return table;
}

constexpr int FP4_ZERO = 12;
constexpr auto FP4_TABLE =
    biased({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, FP4_ZERO);
constexpr auto IQ4_TABLE =
    biased({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, WIDE_ZERO);

// Each run of RUN bytes holds RUN codes in its low nibbles, and the next RUN in its high ones.
template <int RUN, int BYTES>
INLINE void split_nibbles(const uint8_t (&packed)[BYTES], uint8_t* __restrict codes) {
    for (int run = 0; run < BYTES; run += RUN) {
        for (int i = 0; i < RUN; i++) {
            codes[2 * run + i] = packed[run + i] & 15;
            codes[2 * run + RUN + i] = packed[run + i] >> 4;
        }
    }
}

// In each run of bytes, the lowest BITS belong to the first 32 codes, the next to the second 32.
template <int BITS, int BYTES>
INLINE void add_high_bits(const uint8_t (&packed)[BYTES], uint8_t* __restrict codes) {
    for (int run = 0; run < BYTES; run += 32) {
        UNROLLED for (int shift = 0; shift < 8; shift += BITS, codes += 32) {
            for (int i = 0; i < 32; i++) {
                codes[i] |= (packed[run + i] >> shift & ((1 << BITS) - 1)) << 4;
            }
        }
    }
}

// Two halves, then eight scales and eight mins of 6 bits each.
struct ScalesAndMins {
    uint16_t scale, min;
    uint8_t packed[12];

    void unpack(Unpacked& to) const {
        to.scale = scale;
        to.min = min;
        for (int g = 0; g < 4; g++) {
            to.group_scales[g] = int8_t(packed[g] & 63);
            to.group_mins[g] = int8_t(packed[g + 4] & 63);
            to.group_scales[g + 4] = int8_t(packed[g] >> 6 << 4 | (packed[g + 8] & 15));
            to.group_mins[g + 4] = int8_t(packed[g + 4] >> 6 << 4 | packed[g + 8] >> 4);
        }
    }
};

struct Q8_0 {
    static constexpr Format FORMAT{
        .block = 32, .group = 32, .bits = 8, .zero = WIDE_ZERO, .is_wide = true};
    uint16_t scale;
    int8_t values[32];

    void unpack(Unpacked& to) const {
        to.scale = scale;
        for (int i = 0; i < 32; i++) to.codes[i] = uint8_t(values[i] + WIDE_ZERO);
    }
};

struct Q4_0 {
    static constexpr Format FORMAT{.block = 32, .group = 32, .bits = 4, .zero = 8};
    uint16_t scale;
    uint8_t nibbles[16];

    void unpack(Unpacked& to) const {
        to.scale = scale;
        split_nibbles<16>(nibbles, to.codes);
    }
};

struct IQ4_NL : Q4_0 {
    static constexpr Format FORMAT{.block = 32,
                                   .group = 32,
                                   .bits = 4,
                                   .zero = WIDE_ZERO,
                                   .is_wide = true,
                                   .table = Table::IQ4};
};

struct Q5_0 {
    static constexpr Format FORMAT{.block = 32, .group = 32, .bits = 5, .zero = 16};
    uint16_t scale;
    uint8_t high[4], nibbles[16];

    void unpack(Unpacked& to) const {
        to.scale = scale;
        split_nibbles<16>(nibbles, to.codes);
        for (int i = 0; i < 32; i += 4) {  // the product moves each of four bits to its own byte
            const uint32_t bits = (high[i / 8] >> i % 8 & 15) * 0x02040810U & 0x10101010U;
            store(to.codes + i, load<uint32_t>(to.codes + i) | bits);
        }
    }
};

struct MXFP4 {
    static constexpr Format FORMAT{.block = 32,
                                   .group = 32,
                                   .bits = 4,
                                   .zero = FP4_ZERO,
                                   .has_exponent = true,
                                   .table = Table::FP4};
    uint8_t exponent, nibbles[16];

    void unpack(Unpacked& to) const {
        to.scale = exponent;
        split_nibbles<16>(nibbles, to.codes);
    }
};

struct Q4_K {
    static constexpr Format FORMAT{.block = 256, .group = 32, .bits = 4, .has_mins = true};
    ScalesAndMins scales;
    uint8_t nibbles[128];

    void unpack(Unpacked& to) const {
        scales.unpack(to);
        split_nibbles<32>(nibbles, to.codes);
    }
};

struct Q5_K {
    static constexpr Format FORMAT{.block = 256, .group = 32, .bits = 5, .has_mins = true};
    ScalesAndMins scales;
    uint8_t high[32], nibbles[128];

    void unpack(Unpacked& to) const {
        scales.unpack(to);
        split_nibbles<32>(nibbles, to.codes);
        add_high_bits<1>(high, to.codes);
    }
};

struct Q6_K {
    static constexpr Format FORMAT{.block = 256, .group = 16, .bits = 6, .zero = 32};
    uint8_t nibbles[128], high[64];
    int8_t group_scales[16];
    uint16_t scale;

    void unpack(Unpacked& to) const {
        to.scale = scale;
        std::memcpy(to.group_scales, group_scales, sizeof group_scales);
        split_nibbles<64>(nibbles, to.codes);
        add_high_bits<2>(high, to.codes);
    }
};

struct IQ4_XS {
    static constexpr Format FORMAT{.block = 256,
                                   .group = 32,
                                   .bits = 4,
                                   .zero = WIDE_ZERO,
                                   .is_wide = true,
                                   .table = Table::IQ4};
    uint16_t scale, scales_high;
    uint8_t scales_low[4], nibbles[128];

    void unpack(Unpacked& to) const {
        to.scale = scale;
        for (int g = 0; g < 8; g++) {
            const int low = scales_low[g / 2] >> g % 2 * 4 & 15, high = scales_high >> 2 * g & 3;
            to.group_scales[g] = int8_t((high << 4 | low) - 32);
        }
        split_nibbles<16>(nibbles, to.codes);
    }
};

struct F16 {
    static INLINE Floats read(const uint16_t* at) { return from_halves(at); }
};

struct BF16 {
    static INLINE Floats read(const uint16_t* at) { return Floats(widen(at) << 16); }
};

}  // namespace tokenloom
