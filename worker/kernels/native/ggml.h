// The part of ggml's private CPU interface that the kernels plug into.
//
// It is declared here so that the package builds without llama.cpp's source. A test compares
// every size, offset and constant with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tokenloom {

enum class Type : int32_t {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    I32 = 26,
    BF16 = 30,
    MXFP4 = 39,
};

constexpr int32_t UNARY_GELU = 8;  // as the first parameter of a unary node

struct Buffer;
struct BufferType;

struct Tensor {
    Type type;
    Buffer* buffer;
    int64_t ne[4];  // extents, innermost first
    size_t nb[4];   // strides in bytes
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    void* data;
    char name[64];
    void* extra;
    char padding[8];

    template <class T>
    T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(static_cast<char*>(data) + i1 * nb[1] + i2 * nb[2] +
                                    i3 * nb[3]);
    }

    // Counts rows through all three outer dimensions.
    template <class T>
    T* flat_row(int64_t index) const {
        return row<T>(index % ne[1], index / ne[1] % ne[2], index / ne[1] / ne[2]);
    }

    int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
};

// What each of ggml's threads is given for a node.
struct ComputeParams {
    int ith, nth;
    size_t wsize;
    void* wdata;
    void* threadpool;
    bool use_ref;
};

struct BufferType {
    const char* (*get_name)(BufferType*);
    Buffer* (*alloc_buffer)(BufferType*, size_t);
    void* alloc_buffer_n;
    size_t (*get_alignment)(BufferType*);
    void* get_max_size;
    size_t (*get_alloc_size)(BufferType*, const Tensor*);
    void* get_alloc_size_n;
    void* is_host;
    void* device;
    void* context;
};

struct Buffer {
    void (*free_buffer)(Buffer*);
    void* (*get_base)(Buffer*);
    int (*init_tensor)(Buffer*, Tensor*);
    void* memset_tensor;
    void (*set_tensor)(Buffer*, Tensor*, const void*, size_t, size_t);
    void* get_tensor;
    void* set_tensor_2d;
    void* get_tensor_2d;
    void* cpy_tensor;
    void* clear;
    void* reset;
    void* set_tensor_n;
    void* get_tensor_n;
    void* cpy_tensor_n;
    BufferType* buft;
    void* context;
    size_t size;
    int usage;
};

// Computes a kind of node. Either method may decline, and then all threads must.
struct TensorTraits {
    virtual ~TensorTraits() = default;
    virtual bool work_size(int threads, const Tensor* node, size_t& size) = 0;
    virtual bool compute_forward(ComputeParams* params, Tensor* node) = 0;
};

// ggml asks each of these about every node, whichever buffer the node's sources are in.
struct ExtraBufferType {
    virtual ~ExtraBufferType() = default;
    virtual bool supports_op(void* device, const Tensor* node) = 0;
    virtual TensorTraits* get_tensor_traits(const Tensor* node) = 0;
};

// What Python looks up in the loaded ggml, so that this library links to nothing of it.
struct Ggml {
    std::vector<BufferType*>* extra_buffer_types;
    BufferType* cpu_buffer_type;
    void* cpu_device;
    void (*barrier)(void* threadpool);
    void (*chunk_set)(void* threadpool, int value);
    int (*chunk_add)(void* threadpool, int value);
    // The numbers of these operations.
    int32_t mul_mat, mul_mat_id, get_rows, flash_attn_ext, unary, norm;
};

inline Ggml ggml;

}  // namespace tokenloom
