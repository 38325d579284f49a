// Loops of nothing but the kernels' integer dot product, and of nothing but reads.

#include "simd.h"

namespace tokenloom {
namespace {

constexpr int SUMS = REGISTERS == 32 ? 12 : 8;

template <bool WIDE>
int64_t multiply(int64_t rounds) {
    Words sums[SUMS] = {}, weights = splat(0x01020304U), activations = splat(0x05060708U);
    for (int64_t round = 0; round < rounds; round++) {
        UNROLLED for (Words& sum : sums) {
#if defined(TOKENLOOM_NEON)
            asm volatile("" : "+w"(activations));
#else
            asm volatile("" : "+v"(activations));  // so that no product is computed only once
#endif
            sum = Dot<WIDE>::add(sum, weights, activations);
        }
    }
    UNROLLED for (int i = 1; i < SUMS; i++)
        sums[0] += sums[i];
    asm volatile("" : : "r"(sums[0][0]));
    return rounds * SUMS * LANES * 4;
}

}  // namespace

#pragma GCC visibility push(default)

// Returns the number of products.
extern "C" int64_t multiply_for(int64_t rounds, bool is_wide) {
    return is_wide ? multiply<true>(rounds) : multiply<false>(rounds);
}

// Returns the number of bytes. It reads two runs at once, which is as fast as a core can go.
extern "C" int64_t read_through(const char* data, int64_t size) {
    Words sum = {};
    for (int64_t at = 0; at < size / 2; at += CACHE_LINE) {
        sum += load<Words>(data + at) ^ load<Words>(data + size / 2 + at);
    }
    asm volatile("" : : "r"(sum[0]));
    return size;
}

#pragma GCC visibility pop

}  // namespace tokenloom
