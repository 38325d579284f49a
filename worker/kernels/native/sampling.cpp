#include "sampling.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

namespace tokenloom {

namespace {

constexpr int64_t NO_TOKEN = -1;
constexpr int64_t MAX_SPARSE_K = 256;
constexpr int RUN = 8 * LANES;  // logits whose largest is noted
constexpr int64_t LOGITS_PER_THREAD = 1 << 18;
constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15, MIX_1 = 0xBF58476D1CE4E5B9,
                   MIX_2 = 0x94D049BB133111EB;

uint64_t derive(uint64_t key, uint64_t counter) {
    uint64_t z = key + (counter + 1) * GOLDEN;
    z = (z ^ z >> 30) * MIX_1;
    z = (z ^ z >> 27) * MIX_2;
    return z ^ z >> 31;
}

// Each candidate arrives after an exponential delay divided by its weight, and the first wins.
struct Race {
    uint64_t key;
    double best = 0;
    int64_t winner = 0;

    void enter(int64_t candidate, float weight, uint64_t ticket) {
        uint64_t z = (ticket ^ key) * MIX_1;
        z = (z ^ z >> 32) * MIX_2;
        const double uniform = double(z) * (0x1p-64 * (1 - 0x1p-52)) + 0x1p-65;
        if (weight < best * (1 - uniform)) return;  // the delay is at least 1 - uniform
        const double speed = weight * (-1 / std::log(uniform));
        if (speed > best) best = speed, winner = candidate;
    }
};

// The first `count` floats, and `padding` in the other lanes.
INLINE Floats load_some(const float* at, int64_t count, float padding) {
    if (count >= LANES) return load<Floats>(at);
    Floats some = splat(padding);
    for (int lane = 0; lane < count; lane++) some[lane] = at[lane];
    return some;
}

class RowSampler {
   public:
    int64_t sample(const Draw& draw, int64_t vocabulary_size, const uint64_t* all_tickets) {
        logits = draw.logits;
        size = vocabulary_size;
        tickets = all_tickets;
        if (!find_tops()) return NO_TOKEN;
        if (draw.top_k == 1) {
            const float* run =
                logits + (std::find(tops.begin(), tops.end(), top) - tops.begin()) * RUN;
            return std::find(run, logits + size, top) - logits;
        }
        const uint64_t key = derive(derive(draw.seed, 0), draw.position);
        const bool is_sparse = draw.top_k > 0 && draw.top_k <= MAX_SPARSE_K;
        return is_sparse ? among_top_k(draw, key) : among_all(draw, key);
    }

   private:
    const float* logits = nullptr;
    const uint64_t* tickets = nullptr;
    int64_t size = 0, groups = 0, members = 0, stride = 0;
    float top = 0;
    std::vector<float> tops, ranked, weights, sums;
    std::vector<int32_t> ids;

    // False if the row has a NaN or no finite largest value.
    bool find_tops() {
        tops.resize(divide_up(size, RUN));
        Ints is_nan = {};
        top = -INFINITY;
        for (int64_t first = 0; first < size; first += RUN) {
            Floats most = splat(-INFINITY);
            UNROLLED for (int at = 0; at < RUN; at += LANES) {
                if (first + at >= size) break;
                const Floats x = load_some(logits + first + at, size - first - at, -INFINITY);
                is_nan |= x != x;  // NOLINT(misc-redundant-expression)
                most = max(most, x);
            }
            top = std::max(top, tops[first / RUN] = largest(most));
        }
        return std::isfinite(top) && sum_lanes(is_nan)[0] == 0;
    }

    // Puts the k likeliest of the allowed tokens in `ids`, likeliest first.
    void find_likeliest(int64_t k) {
        float floor = -FLT_MAX;
        if (k <= std::ssize(tops)) {  // k runs each hold a value this large
            ranked = tops;
            std::nth_element(ranked.begin(), ranked.end() - k, ranked.end());
            floor = std::max(floor, ranked.end()[-k]);
        }
        ids.clear();
        for (int64_t first = 0; first < size; first += RUN) {
            if (tops[first / RUN] < floor) continue;
            for (int64_t id = first; id < std::min(size, first + RUN); id++) {
                if (logits[id] >= floor) ids.push_back(int32_t(id));
            }
        }
        k = std::min<int64_t>(k, std::ssize(ids));
        std::partial_sort(ids.begin(), ids.begin() + k, ids.end(), [&](int32_t a, int32_t b) {
            return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
        });
        ids.resize(k);
    }

    int64_t among_top_k(const Draw& draw, uint64_t key) {
        find_likeliest(draw.top_k);
        weights.clear();
        float total = 0, mass = 0;
        for (const int32_t id : ids) {
            total += weights.emplace_back(std::exp((logits[id] - top) / float(draw.temperature)));
        }
        Race race{key};
        for (size_t i = 0; i < ids.size() && weights[i] >= float(draw.min_p); i++) {
            race.enter(ids[i], weights[i], tickets[ids[i]]);
            mass += weights[i];
            if (draw.top_p < 1 && mass >= float(draw.top_p) * total) break;
        }
        return race.winner;
    }

    // Token `member * groups + group` is in that row and column of `weights`.
    void set_weights(const Draw& draw) {
        groups = int64_t(std::sqrt(double(size)));
        members = divide_up(size, groups);
        stride = round_up(groups, LANES);
        weights.resize(members * stride);
        sums.assign(stride, 0);
        float least = -INFINITY;
        if (draw.top_k > 0 && draw.top_k < size) {
            find_likeliest(draw.top_k);
            least = logits[ids.back()];
        }
        const auto scale = float(LOG2_E / draw.temperature);
        for (int64_t member = 0; member < members; member++) {
            const int64_t first = member * groups, count = std::min(groups, size - first);
            for (int64_t at = 0; at < stride; at += LANES) {
                const Floats x =
                    load_some(logits + first + std::min(at, count), count - at, -INFINITY);
                const Floats weight = x >= least ? exp2((x - top) * scale) : Floats{};
                store(&weights[member * stride + at], weight);
                store(&sums[at], load<Floats>(&sums[at]) + weight);
            }
        }
    }

    // Makes `sums` those of each group's weights that are at least `least`.
    void sum_groups(float least) {
        std::fill(sums.begin(), sums.end(), 0.0F);
        for (int64_t member = 0; member < members; member++) {
            for (int64_t at = 0; at < stride; at += LANES) {
                const auto weight = load<Floats>(&weights[member * stride + at]);
                store(&sums[at], load<Floats>(&sums[at]) + (weight >= least ? weight : Floats{}));
            }
        }
    }

    double total_weight() const {
        double total = 0;
        for (const float sum : sums) total += sum;
        return total;
    }

    int64_t among_all(const Draw& draw, uint64_t key) {
        set_weights(draw);
        const double nucleus = draw.top_p * total_weight();
        auto least = float(draw.min_p);
        if (least > 0) sum_groups(least);
        for (;; key = derive(key, 0)) {
            Race group{key}, member{key};
            for (int64_t g = 0; g < groups; g++) group.enter(g, sums[g], tickets[g]);
            for (int64_t m = 0; m < members; m++) {
                const float weight = weights[m * stride + group.winner];
                if (weight >= least) member.enter(m, weight, tickets[groups + m]);
            }
            const int64_t token = member.winner * groups + group.winner;
            const float weight = weights[member.winner * stride + group.winner];
            if (draw.top_p == 1 || weight >= 1) return token;
            least = std::nextafter(weight, 2.0F);
            sum_groups(least);
            if (total_weight() < nucleus) return token;
        }
    }
};

}  // namespace

void tokenloom_sample(const Draw* draws, int64_t count, int64_t vocabulary_size,
                      const uint64_t* tickets, int64_t threads, int64_t* tokens) {
    std::atomic<int64_t> next = 0;
    const auto work = [&] {
        thread_local RowSampler sampler;
        for (int64_t i = next++; i < count; i = next++) {
            tokens[i] = sampler.sample(draws[i], vocabulary_size, tickets);
        }
    };
    std::vector<std::thread> helpers;
    try {
        threads = std::min(threads, count * vocabulary_size / LOGITS_PER_THREAD);
        while (std::ssize(helpers) + 1 < threads) helpers.emplace_back(work);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace tokenloom
