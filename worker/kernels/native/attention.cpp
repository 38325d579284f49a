#include "attention.h"

#include <bit>
#include <numeric>

#include "attention_tile.h"

namespace tokenloom {
namespace {

constexpr int TASKS_PER_THREAD = 4;
constexpr int STAGE_FROM_QUERIES = QUERY_ROWS + 1;
constexpr int64_t LEAST_PART_COST = 256;

// A node's work, cut into tasks: a block of tokens, a range of KV heads, and a part of the cells.
// The first thread makes it, and keeps the memory from one node to the next.
struct Job {
    const Tensor* node;
    const AttentionPlan* plan;
    Softmax softmax;
    int64_t tokens, heads, group;  // `group` query heads share a KV head
    int64_t ranges, parts;
    std::vector<Query> queries;       // [part][token][head]
    std::vector<float> partial_sums;  // of the parts after the first, which sums into the result

    void set(const Tensor& attention, const AttentionPlan& cells, int64_t threads) {
        node = &attention;
        plan = &cells;
        const Tensor &q = *node->src[0], &k = *node->src[1];
        const auto scale = std::bit_cast<float>(node->op_params[0]);
        const auto cap = std::bit_cast<float>(node->op_params[2]);
        softmax = {scale * LOG2_E * (cap != 0 ? 2 / cap : 1), cap * LOG2_E, node->ne[0]};
        tokens = q.ne[1] * q.ne[3];
        heads = q.ne[2];
        group = heads / k.ne[2];

        // A cell's heads lie side by side, so memory prefers a task that takes many. One block is
        // cut into a task for each thread, by cells as far as its heads cannot be shared evenly.
        const int64_t blocks = std::ssize(plan->blocks);
        const int64_t most_parts = std::max<int64_t>(1, plan->blocks.back().cost / LEAST_PART_COST);
        ranges =
            blocks > 1 ? divide_up(TASKS_PER_THREAD * threads, blocks) : std::gcd(k.ne[2], threads);
        if (blocks == 1 && ranges * most_parts < threads) ranges = threads;
        ranges = std::min(ranges, k.ne[2]);
        parts = std::clamp<int64_t>(threads / (blocks * ranges), 1, most_parts);
        grow(queries, parts * tokens * heads);
        grow(partial_sums, (parts - 1) * tokens * heads * node->ne[0]);
    }

    template <class T>
    static void grow(std::vector<T>& memory, int64_t size) {
        if (size > std::ssize(memory)) memory.resize(size);
    }

    int64_t tasks() const { return std::ssize(plan->blocks) * ranges * parts; }
    Query& query(int64_t part, int64_t token, int64_t head) {
        return queries[(part * tokens + token) * heads + head];
    }

    void start(int64_t part, int64_t token, int64_t head) {
        const Tensor& q = *node->src[0];
        const int64_t size = softmax.value_size;
        float* out = part ? partial_sums.data() + (part - 1) * tokens * heads * size
                          : static_cast<float*>(node->data);
        out += (token * heads + head) * size;
        std::fill_n(out, size, 0.0F);
        query(part, token, head) = {Floats{}, q.row<float>(token % q.ne[1], head, token / q.ne[1]),
                                    out, NO_SCORE};
    }

    // Joins the parts and the head's sink, which takes weight and has no value.
    void finish(int64_t token, int64_t head) {
        Query& whole = query(0, token, head);
        for (int64_t part = 1; part < parts; part++) {
            const Query& other = query(part, token, head);
            softmax.raise_top(whole, other.top);
            const Floats fade = exp2(splat(other.top - whole.top));
            whole.totals += other.totals * fade;
            for (int64_t d = 0; d < softmax.value_size; d += LANES) {
                store(whole.out + d,
                      fma(load<Floats>(other.out + d), fade, load<Floats>(whole.out + d)));
            }
        }
        if (const Tensor* sinks = node->src[4]) {
            const float sink = sinks->row<float>(0)[head] * LOG2_E;
            softmax.raise_top(whole, sink);
            whole.totals[0] += std::exp2(sink - whole.top);
        }
        const float total = sum_lanes(whole.totals)[0], inverse = total == 0 ? 0 : 1 / total;
        for (int64_t d = 0; d < softmax.value_size; d += LANES) {
            store(whole.out + d, load<Floats>(whole.out + d) * inverse);
        }
    }
};

// Takes all the queries that see a tile through one KV head of it.
template <class Cache>
void attend_to_tile(Job& job, Query* block_queries, const CellTile& tile, int64_t head,
                    const TileRows& rows) {
    const auto in_groups = [&](const auto& source) {
        const int64_t total = tile.viewer_count * job.group;
        const Viewer* viewer = tile.viewers;
        for (int64_t done = 0, member = 0, left = divide_up(total, QUERY_ROWS); left > 0; left--) {
            const auto count = int((total - done) / left);
            Query* queries[QUERY_ROWS];
            int cells[QUERY_ROWS];
            for (int n = 0; n < count; n++, done++) {
                queries[n] = block_queries + viewer->token * job.heads + head * job.group + member;
                cells[n] = viewer->cells;
                if (++member == job.group) member = 0, viewer++;
            }
            with_constant<QUERY_ROWS>(
                count, [&]<int N>() { attend<N>(source, job.softmax, queries, cells); });
        }
    };
    if (tile.viewer_count * job.group < STAGE_FROM_QUERIES) {
        return in_groups(DirectTile<Cache>{rows});
    }
    thread_local std::vector<Floats> memory;
    const int64_t key_size = rows.keys.size, value_size = rows.values.size;
    Job::grow(memory, (key_size + value_size) * TILE_CELLS / LANES);
    const StagedTile staged{memory.data(), memory.data() + key_size * TILE_CELLS / LANES, key_size,
                            value_size};
    staged.fill<Cache>(rows);
    in_groups(staged);
}

void run_task(Job& job, int64_t task) {
    const Tensor &k = *job.node->src[1], &v = *job.node->src[2];
    // A prompt's last tokens see the most, so they go first.
    const TokenBlock& block = job.plan->blocks.rbegin()[task / job.ranges / job.parts];
    const int64_t part = task / job.ranges % job.parts;
    const int64_t first_head = k.ne[2] * (task % job.ranges) / job.ranges;
    const int64_t end_head = k.ne[2] * (task % job.ranges + 1) / job.ranges;
    const auto for_each_query = [&](auto visit) {
        for (int64_t token = block.first_token; token < block.first_token + block.tokens; token++) {
            for (int64_t h = first_head * job.group; h < end_head * job.group; h++) visit(token, h);
        }
    };
    const auto first_tile = [&](int64_t of_part) {
        return std::partition_point(block.tiles.begin(), block.tiles.end(), [&](const auto& tile) {
            return tile.cost_before * job.parts < block.cost * of_part;
        });
    };

    for_each_query([&](int64_t token, int64_t head) { job.start(part, token, head); });
    Query* queries = &job.query(part, block.first_token, 0);
    for (auto tile = first_tile(part), end = first_tile(part + 1); tile != end; ++tile) {
        for (int64_t head = first_head; head < end_head; head++) {
            const bool is_last = head + 1 == end_head;
            const CellTile& next = is_last && tile + 1 != end ? tile[1] : *tile;
            const TileRows rows{
                {k, *tile, head}, {v, *tile, head}, {k, next, is_last ? first_head : head + 1}};
            if (k.type == Type::F16) attend_to_tile<F16Cache>(job, queries, *tile, head, rows);
            else attend_to_tile<Q8Cache>(job, queries, *tile, head, rows);
        }
    }
    if (job.parts == 1) {
        for_each_query([&](int64_t token, int64_t head) { job.finish(token, head); });
    }
}

// Layers with the same mask share a plan. A sliding-window model has two masks.
struct PlanCache {
    using Key = std::array<const Tensor*, 2>;
    Key keys[2] = {};
    AttentionPlan plans[2];
    int latest = 0;

    void clear() { keys[0] = keys[1] = {}; }

    const AttentionPlan& get(const Tensor& node) {
        const Key key = {node.src[3] ? node.src[3] : &node, node.src[5]};
        if (keys[latest] != key) latest = !latest;
        if (keys[latest] != key) {
            keys[latest] = key;
            plans[latest].build(node);
        }
        return plans[latest];
    }
};

// Of the thread that plans a graph, which is also the first of those that compute it.
thread_local PlanCache plan_cache;
thread_local Job own_job;

}  // namespace

bool Attention::handles(const Tensor& node) {
    if (node.op != ggml.flash_attn_ext) return false;
    const Tensor &q = *node.src[0], &k = *node.src[1], &v = *node.src[2];
    const Tensor* mask = node.src[3];
    const bool has_alibi = std::bit_cast<float>(node.op_params[1]) > 0;
    const auto fits = [](int64_t size) { return size % 16 == 0 && size <= MOST_HEAD_SIZE; };
    return q.type == Type::F32 && (k.type == Type::F16 || k.type == Type::Q8_0) &&
           v.type == k.type && fits(k.ne[0]) && fits(v.ne[0]) && k.ne[2] == v.ne[2] &&
           k.ne[3] == v.ne[3] && (mask || !node.src[5]) && (!mask || mask->ne[2] == 1) &&
           !has_alibi;
}

// ggml asks before each run of a graph, when the masks may have changed. It is left to reserve
// its own work buffer, which it needs if we decline a mask.
bool Attention::work_size(int, const Tensor*, size_t&) {
    plan_cache.clear();
    return false;
}

bool Attention::compute_forward(ComputeParams* params, Tensor* node) {
    void* pool = params->threadpool;
    auto* shared = static_cast<Job**>(params->wdata);
    if (params->ith == 0) {
        own_job.set(*node, plan_cache.get(*node), params->nth);
        *shared = &own_job;
        ggml.chunk_set(pool, params->nth);
    }
    ggml.barrier(pool);
    Job& job = **shared;
    if (!job.plan->is_usable) {
        ggml.barrier(pool);  // ggml is about to write over the work buffer
        return false;
    }
    for (int64_t task = params->ith; task < job.tasks(); task = ggml.chunk_add(pool, 1)) {
        run_task(job, task);
    }
    if (job.parts > 1) {
        ggml.barrier(pool);
        const int64_t count = job.tokens * job.heads;
        for (int64_t i = count * params->ith / params->nth;
             i < count * (params->ith + 1) / params->nth; i++) {
            job.finish(i / job.heads, i % job.heads);
        }
    }
    if (params->ith == 0) computed++;
    return true;
}

}  // namespace tokenloom
