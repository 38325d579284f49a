// The nodes that read weights in our layout: dense products, experts' products and embeddings.
#pragma once

#include "ggml.h"

namespace tokenloom {

struct AdaptedStep;
struct WeightType;

size_t packed_bytes(const Tensor& weights, const WeightType& type);
// Lays out the weights, and keeps their type as their `extra`.
void pack(Tensor& weights, const WeightType& type, const void* from_file);

struct MatMul final : TensorTraits {
    const AdaptedStep* adapted = nullptr;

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
