// Stands in for ggml, so that the kernels can run under sanitizers and emulators.
//
// It reads requests from standard input until it ends. Every tensor and the work buffer have an
// allocation of their exact size, so that the address sanitizer sees any stray access.

#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>

#include "extension.h"
#include "sampling.h"

using namespace tokenloom;

namespace {

enum Operation { MUL_MAT = 1, MUL_MAT_ID, GET_ROWS, FLASH_ATTN_EXT, SAMPLE, UNARY, NORM, ENCODER };
constexpr int SOURCES = 6;

using Memory = std::unique_ptr<char, decltype([](char* memory) { std::free(memory); })>;

struct Pool {
    std::barrier<> barrier;
    std::atomic<int> chunk = 12345;  // as an earlier node may have left it
};

// The memory starts as NaNs, which show in any result that reads or leaves them.
Memory allocate(size_t size) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, size)) std::abort();
    return Memory(static_cast<char*>(std::memset(memory, 0xFF, size)));
}

void read_into(void* to, size_t size) {
    if (std::fread(to, 1, size, stdin) != size) std::exit(0);
}

int64_t read_number() {
    int64_t number = 0;
    read_into(&number, sizeof number);
    return number;
}

Memory read_bytes(size_t size) {
    Memory memory = allocate(size);
    read_into(memory.get(), size);
    return memory;
}

void write_bytes(const void* data, int64_t size) {
    std::fwrite(&size, sizeof size, 1, stdout);
    std::fwrite(data, 1, size, stdout);
    std::fflush(stdout);
}

struct Input {
    Tensor tensor{};
    Memory memory;

    // False if there is no such tensor.
    bool read() {
        const int64_t type = read_number();
        if (type < 0) return false;
        tensor.type = Type(type);
        read_into(tensor.ne, sizeof tensor.ne);
        read_into(tensor.nb, sizeof tensor.nb);
        memory = read_bytes(read_number());
        tensor.data = memory.get();
        return true;
    }

    void move_to(BufferType* ours) {
        Memory packed = allocate(ours->get_alloc_size(ours, &tensor));
        tensor.buffer = ours->alloc_buffer(ours, 0);
        tensor.data = packed.get();
        tensor.buffer->set_tensor(tensor.buffer, &tensor, memory.get(), 0, tensor.nb[3]);
        memory = std::move(packed);
    }
};

// Answers with nothing if the kernels decline the node.
void compute(Operation operation, int threads, BufferType* ours) {
    Input result, sources[SOURCES];
    result.read();
    Tensor& node = result.tensor;
    node.op = operation;
    read_into(node.op_params, 3 * sizeof(float));
    for (int i = 0; i < SOURCES; i++)
        node.src[i] = sources[i].read() ? &sources[i].tensor : nullptr;
    if (operation < FLASH_ATTN_EXT) sources[0].move_to(ours);

    TensorTraits* traits = static_cast<ExtraBufferType*>(ours->context)->get_tensor_traits(&node);
    std::atomic<int> computed = 0;
    if (traits) {
        size_t size = 0;
        if (!traits->work_size(threads, &node, size)) size = 64;  // ggml's own is never less
        const Memory work = allocate(size + 8);  // ggml does not align it to a cache line
        Pool pool{std::barrier<>(threads)};
        const auto run = [&](int thread) {
            ComputeParams params{thread, threads, size, work.get() + 8, &pool, false};
            computed += traits->compute_forward(&params, &node);
        };
        std::vector<std::thread> others;
        for (int thread = 1; thread < threads; thread++) others.emplace_back(run, thread);
        run(0);
        for (std::thread& other : others) other.join();
    }
    if (computed % threads) std::abort();
    write_bytes(node.data, computed ? int64_t(node.ne[3] * node.nb[3]) : 0);
}

void sample(int threads) {
    const int64_t count = read_number(), size = read_number();
    const Memory tickets = read_bytes(read_number());
    std::vector<Draw> draws(count);
    std::vector<Memory> rows;
    for (Draw& draw : draws) {
        read_into(&draw, sizeof draw);
        draw.logits = reinterpret_cast<float*>(rows.emplace_back(read_bytes(4 * size)).get());
    }
    std::vector<int64_t> tokens(count);
    tokenloom_sample(draws.data(), count, size, reinterpret_cast<uint64_t*>(tickets.get()), threads,
                     tokens.data());
    write_bytes(tokens.data(), 8 * count);
}

}  // namespace

int main() {
    static Buffer buffer{.get_base = [](Buffer*) -> void* { return nullptr; }};
    BufferType plain{.alloc_buffer = [](BufferType*, size_t) { return &buffer; }};
    std::vector<BufferType*> extra;
    const Ggml ggml{
        &extra,
        &plain,
        nullptr,
        [](void* pool) { static_cast<Pool*>(pool)->barrier.arrive_and_wait(); },
        [](void* pool, int value) { static_cast<Pool*>(pool)->chunk = value; },
        [](void* pool, int value) { return static_cast<Pool*>(pool)->chunk.fetch_add(value); },
        MUL_MAT,
        MUL_MAT_ID,
        GET_ROWS,
        FLASH_ATTN_EXT,
        UNARY,
        NORM,
    };
    BufferType* ours = tokenloom_install(&ggml);
    tokenloom_take_attention(true);
    while (true) {
        const auto operation = Operation(read_number());
        const auto threads = int(read_number());
        if (operation == SAMPLE) sample(threads);
        else if (operation == ENCODER) tokenloom_take_weights(nullptr, true);
        else compute(operation, threads, ours);
    }
}
