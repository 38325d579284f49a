// The nodes that read weights in our layout: dense products, experts' products and embeddings.
#pragma once

#include "ggml.h"

namespace tokenloom {

size_t packed_bytes(const Tensor& weights);
void pack(const Tensor& weights, const void* from_file);

struct MatMul final : TensorTraits {
    static bool handles(const Tensor& node);
    bool work_size(int threads, const Tensor* node, size_t& size) override;
    bool compute_forward(ComputeParams* params, Tensor* node) override;
};

struct GetRows final : TensorTraits {
    static bool handles(const Tensor& node);
    bool work_size(int threads, const Tensor* node, size_t& size) override;
    bool compute_forward(ComputeParams* params, Tensor* node) override;
};

}  // namespace tokenloom
