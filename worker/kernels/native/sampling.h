// Samples a batch of rows. It gives the tokens that worker/sampling/sampler.py does, which
// explains the method, unless two candidates tie to within rounding.
#pragma once

#include <cstdint>

namespace tokenloom {

struct Draw {
    const float* logits;
    uint64_t seed;
    int64_t position;
    int64_t top_k;  // 1 is greedy, and 0 or less is no limit
    double temperature, top_p, min_p;
};

// Writes -1 for a row in which no token is allowed.
extern "C" __attribute__((visibility("default"))) void tokenloom_sample(
    const Draw* draws, int64_t count, int64_t vocabulary_size, const uint64_t* tickets,
    int64_t threads, int64_t* tokens);

}  // namespace tokenloom
