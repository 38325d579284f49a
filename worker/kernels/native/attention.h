// ggml's flash attention node.
#pragma once

#include <atomic>

#include "ggml.h"

namespace tokenloom {

struct Attention final : TensorTraits {
    std::atomic<int64_t> computed = 0;  // nodes, for the self-check to see that it was not ggml

    static bool handles(const Tensor& node);
    bool work_size(int threads, const Tensor* node, size_t& size) override;
    bool compute_forward(ComputeParams* params, Tensor* node) override;
};

}  // namespace tokenloom
