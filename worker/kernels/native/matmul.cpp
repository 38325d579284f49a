#include "matmul.h"

#include <numeric>

#include "lora.h"
#include "tile.h"
#include "weights.h"

namespace tokenloom {
namespace {

// Up to this many activations, each thread rounds its own copy sooner than wait at a barrier.
constexpr int64_t MOST_UNSHARED = 8192;
// Rows meet the weights in batches that stay in the L2 cache.
constexpr int64_t BATCH_BYTES = 256 << 10;
constexpr int64_t LEAST_BATCH_ROWS = 48;

// A weight tensor in our layout: the panels of one matrix, or of each expert's in turn.
struct Panels {
    const WeightType& type;
    const int64_t width, height, count;  // of one matrix
    const size_t bytes;                  // of one panel
    char* const data;

    explicit Panels(const Tensor& weights)
        : Panels(weights, *static_cast<const WeightType*>(weights.extra)) {}

    Panels(const Tensor& weights, const WeightType& type)
        : type(type),
          width(weights.ne[0]),
          height(weights.ne[1]),
          count(divide_up(height, PANEL)),
          bytes(type.panel_bytes(width)),
          data(static_cast<char*>(weights.data)) {}

    char* at(int64_t matrix, int64_t panel) const {
        return data + (matrix * count + panel) * bytes;
    }
    Columns columns(int64_t panel) const {
        return {panel * PANEL, std::min<int64_t>(PANEL, height - panel * PANEL)};
    }
};

// Rows that are multiplied by the same matrix.
struct Batch {
    int matrix, first, count;
};

// A product's rows in batches, laid out in ggml's work buffer.
class Product {
   public:
    const Panels panels;
    const bool is_shared;

    explicit Product(const Tensor& node)
        : panels(*node.src[0]),
          is_shared(node.src[1]->rows() * panels.width > MOST_UNSHARED),
          node(node),
          x(*node.src[1]),
          matrices(node.src[0]->ne[2]),
          activation_bytes(panels.type.activation_bytes(panels.width)) {
        offsets[1] = offsets[0] + lines(x.rows() * activation_bytes);
        offsets[2] = offsets[1] + lines(node.rows() * sizeof(Row));
        offsets[3] = offsets[2] + lines((matrices + 1) * sizeof(int));
        offsets[4] =
            offsets[3] + lines((matrices + node.rows() / LEAST_BATCH_ROWS) * sizeof(Batch));
    }

    size_t work_bytes(int threads) const {
        return CACHE_LINE + threads * scratch_bytes() + (is_shared ? 1 : threads) * offsets[4];
    }

    void prepare(const ComputeParams& params) {
        char* work = static_cast<char*>(params.wdata);
        work += -reinterpret_cast<uintptr_t>(work) % CACHE_LINE;
        scratch = work + params.ith * scratch_bytes();
        base = work + params.nth * scratch_bytes() + (is_shared ? 0 : params.ith * offsets[4]);
        const int thread = is_shared ? params.ith : 0, threads = is_shared ? params.nth : 1;
        for (int64_t r = x.rows() * thread / threads; r < x.rows() * (thread + 1) / threads; r++) {
            panels.type.prepare(x.flat_row<float>(r), panels.width, base + r * activation_bytes);
        }
        if (thread == 0) make_batches();
        if (is_shared) {
            if (thread == 0) ggml.chunk_set(params.threadpool, 0);
            ggml.barrier(params.threadpool);
        }
    }

    // A task is one batch and one panel.
    int64_t tasks() const { return ends()[matrices] * panels.count; }

    void run(int64_t task, int64_t next) const {
        const Batch& batch = batches()[task / panels.count];
        panels.type.multiply(weights(task), weights(next), panels.width, rows() + batch.first,
                             batch.count, panels.columns(task % panels.count), scratch);
    }

   private:
    const Tensor &node, &x;
    const int64_t matrices;
    const size_t activation_bytes;
    size_t offsets[5] = {};
    char *base = nullptr, *scratch = nullptr;

    static size_t lines(size_t bytes) { return round_up(int64_t(bytes), CACHE_LINE); }
    size_t scratch_bytes() const { return lines(panels.type.scratch_bytes(panels.width)); }
    Row* rows() const { return reinterpret_cast<Row*>(base + offsets[1]); }
    // Where each matrix's rows end, and then the number of batches.
    int* ends() const { return reinterpret_cast<int*>(base + offsets[2]); }
    Batch* batches() const { return reinterpret_cast<Batch*>(base + offsets[3]); }

    const char* weights(int64_t task) const {
        return panels.at(batches()[task / panels.count].matrix, task % panels.count);
    }

    // Calls `visit(matrix, row of x, row of the result)`. An expert of -1 stands for none.
    template <class Visit>
    void for_each_row(Visit visit) const {
        if (node.op == ggml.mul_mat) {
            for (int64_t r = 0; r < node.rows(); r++) visit(0, r, r);
            return;
        }
        for (int64_t token = 0; token < node.ne[2]; token++) {
            const int32_t* experts = node.src[2]->row<int32_t>(token);
            for (int64_t i = 0; i < node.ne[1]; i++) {
                visit(experts[i], token * x.ne[1] + i % x.ne[1], token * node.ne[1] + i);
            }
        }
    }

    void make_batches() const {
        int* end = ends();
        std::fill_n(end, matrices, 0);
        for_each_row([&](int matrix, int64_t, int64_t) {
            if (matrix >= 0) end[matrix]++;
        });
        std::exclusive_scan(end, end + matrices, end, 0);
        for_each_row([&](int matrix, int64_t from, int64_t to) {
            float* out = static_cast<float*>(node.data) + to * node.ne[0];
            const void* in = base + from * activation_bytes;
            if (matrix < 0) std::fill_n(out, node.ne[0], 0.0F);
            else rows()[end[matrix]++] = {activation_bytes ? in : x.flat_row<float>(from), out};
        });
        const auto row_bytes = int64_t(activation_bytes ? activation_bytes : x.ne[0] * 4);
        const int64_t most = std::max(LEAST_BATCH_ROWS, BATCH_BYTES / row_bytes / 12 * 12);
        int made = 0;
        for (int matrix = 0, first = 0; matrix < matrices; matrix++) {
            for (int64_t left = divide_up(end[matrix] - first, most); left > 0; left--) {
                const int64_t rest = end[matrix] - first;
                const auto count = int(std::min(rest, round_up(divide_up(rest, left), 12)));
                if (count > 0) batches()[made++] = {matrix, first, count};
                first += count;
            }
        }
        end[matrices] = made;
    }
};

// Hands a thread its tasks. Most are a run of its own, which memory streams best. Where the
// threads have met at a barrier, the last go to whichever is free, since cores differ in speed.
class TaskQueue {
   public:
    TaskQueue(const ComputeParams& params, int64_t tasks, bool can_share)
        : pool(params.threadpool),
          tasks(tasks),
          owned(can_share ? tasks * 3 / 4 / params.nth * params.nth : tasks),
          run(std::max<int64_t>(1, tasks / params.nth / 32)),
          next(owned * params.ith / params.nth),
          end(owned * (params.ith + 1) / params.nth) {}

    // -1 when there are no more.
    int64_t take() {
        if (next == end && owned < tasks) {
            next = std::min(tasks, owned + ggml.chunk_add(pool, 1) * run);
            end = std::min(tasks, next + run);
        }
        return next < end ? next++ : -1;
    }

   private:
    void* const pool;
    const int64_t tasks, owned, run;
    int64_t next, end;
};

}  // namespace

size_t packed_bytes(const Tensor& weights, const WeightType& type) {
    const Panels panels(weights, type);
    return weights.ne[2] * panels.count * panels.bytes;
}

void pack(Tensor& weights, const WeightType& type, const void* from_file) {
    weights.extra = const_cast<WeightType*>(&type);
    const Panels panels(weights);
    for (int64_t matrix = 0; matrix < weights.ne[2]; matrix++) {
        for (int64_t panel = 0; panel < panels.count; panel++) {
            const auto [first, count] = panels.columns(panel);
            const size_t offset = matrix * weights.nb[2] + first * weights.nb[1];
            if (count < PANEL) std::memset(panels.at(matrix, panel), 0, panels.bytes);
            panels.type.pack(static_cast<const char*>(from_file) + offset, int(count), panels.width,
                             panels.at(matrix, panel));
        }
    }
}

bool MatMul::handles(const Tensor& node) {
    if (node.op != ggml.mul_mat && node.op != ggml.mul_mat_id) return false;
    const Tensor &weights = *node.src[0], &x = *node.src[1];
    const bool is_matrix = weights.ne[3] == 1 && (weights.ne[2] == 1 || node.op == ggml.mul_mat_id);
    return is_matrix && x.type == Type::F32 && x.nb[0] == sizeof(float);
}

bool MatMul::work_size(int threads, const Tensor* node, size_t& size) {
    size = Product(*node).work_bytes(threads);
    return true;
}

bool MatMul::compute_forward(ComputeParams* params, Tensor* node) {
    Product product(*node);
    product.prepare(*params);
    TaskQueue queue(*params, product.tasks(), product.is_shared);
    for (int64_t task = queue.take(); task >= 0;) {
        const int64_t next = queue.take();
        product.run(task, next < 0 ? task : next);
        task = next;
    }
    if (adapted && node->op == ggml.mul_mat) add_adapters(*adapted, *params, *node);
    return true;
}

bool GetRows::handles(const Tensor& node) {
    return node.op == ggml.get_rows && node.src[0]->rows() == node.src[0]->ne[1];
}

bool GetRows::work_size(int, const Tensor*, size_t& size) {
    size = 0;
    return true;
}

bool GetRows::compute_forward(ComputeParams* params, Tensor* node) {
    const Panels panels(*node->src[0]);
    const Tensor& ids = *node->src[1];
    for (int64_t i = params->ith; i < ids.ne[0]; i += params->nth) {
        const auto id = load<int32_t>(ids.row<char>(0) + i * ids.nb[0]);
        panels.type.get_row(panels.at(0, id / PANEL), id % PANEL, panels.width,
                            node->row<float>(i));
    }
    return true;
}

}  // namespace tokenloom
