// The nodes between an encoder's products: GELU and layer norm.
#pragma once

#include "ggml.h"

namespace tokenloom {

struct Rowwise final : TensorTraits {
    static bool handles(const Tensor& node);
    bool work_size(int, const Tensor*, size_t&) override { return false; }
    bool compute_forward(ComputeParams* params, Tensor* node) override;
};

}  // namespace tokenloom
