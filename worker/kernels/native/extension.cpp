// Plugs the kernels into ggml's CPU back end, as a buffer type that is asked before its own.

#include "extension.h"

#include <sys/mman.h>

#include <cstdlib>

#include "attention.h"
#include "matmul.h"
#include "rowwise.h"
#include "simd.h"
#include "weights.h"

namespace tokenloom {
namespace {

constexpr int64_t HUGE_PAGE = 2 << 20;

BufferType buffer_type;

struct Extension final : ExtraBufferType {
    MatMul matmul;
    GetRows get_rows;
    Attention attention;
    Rowwise rowwise;
    WantsWeights wants_weights = nullptr;
    bool attends = false, rounds_halves = false;

    const WeightType* type_for(const Tensor& weights) const {
        if (weights.extra) return static_cast<const WeightType*>(weights.extra);
        return weight_type(weights.type, rounds_halves);
    }

    static bool reads_ours(const Tensor& node) {
        return node.src[0] && node.src[0]->buffer && node.src[0]->buffer->buft == &buffer_type;
    }

    // The loader asks with weights that have no memory yet, to find where to put them.
    bool supports_op(void*, const Tensor* node) override {
        if (!reads_ours(*node) || !(MatMul::handles(*node) || GetRows::handles(*node)))
            return false;
        const Tensor& weights = *node->src[0];
        if (weights.data) return !weights.view_src;
        return type_for(weights) && wants_weights && wants_weights(weights.name);
    }

    TensorTraits* get_tensor_traits(const Tensor* node) override {
        if (attends && Attention::handles(*node)) return &attention;
        if (attends && Rowwise::handles(*node)) return &rowwise;
        if (!reads_ours(*node)) return nullptr;
        if (MatMul::handles(*node)) return &matmul;
        return GetRows::handles(*node) ? &get_rows : nullptr;
    }
};

Extension extension;

// Weights are read from end to end in every step, and small pages would miss the TLB throughout.
void ask_for_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] size_t size) {
#if defined(MADV_HUGEPAGE)
    const size_t before = -reinterpret_cast<uintptr_t>(data) % HUGE_PAGE;
    if (size > before)
        madvise(data + before, (size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

Buffer* allocate(BufferType*, size_t size) {
    Buffer* buffer = ggml.cpu_buffer_type->alloc_buffer(ggml.cpu_buffer_type, size);
    if (!buffer) return nullptr;
    ask_for_huge_pages(static_cast<char*>(buffer->get_base(buffer)), size);
    buffer->buft = &buffer_type;
    buffer->set_tensor = [](Buffer*, Tensor* weights, const void* data, size_t offset,
                            size_t bytes) {
        if (offset || bytes != weights->nb[3]) std::abort();  // llama.cpp loads whole tensors
        pack(*weights, *extension.type_for(*weights), data);
    };
    buffer->get_tensor = buffer->cpy_tensor = nullptr;  // they would give our layout as ggml's
    return buffer;
}

}  // namespace

size_t tokenloom_tensor_size() { return sizeof(Tensor); }

BufferType* tokenloom_install(const Ggml* loaded) {
    ggml = *loaded;
    buffer_type.get_name = [](BufferType*) { return "CPU_TOKENLOOM"; };
    buffer_type.alloc_buffer = allocate;
    buffer_type.get_alignment = [](BufferType*) { return size_t{CACHE_LINE}; };
    buffer_type.get_alloc_size = [](BufferType*, const Tensor* of) {
        return packed_bytes(*of, *extension.type_for(*of));
    };
    buffer_type.device = ggml.cpu_device;
    buffer_type.context = static_cast<ExtraBufferType*>(&extension);
    ggml.extra_buffer_types->insert(ggml.extra_buffer_types->begin(), &buffer_type);
    return &buffer_type;
}

void tokenloom_take_weights(WantsWeights wants, bool rounds_halves) {
    extension.wants_weights = wants;
    extension.rounds_halves = rounds_halves;
}

void tokenloom_take_attention(bool attends) { extension.attends = attends; }
void tokenloom_adapt(const AdaptedStep* step) { extension.matmul.adapted = step; }
int64_t tokenloom_attention_count() { return extension.attention.computed; }

}  // namespace tokenloom
