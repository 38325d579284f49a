#include "weights.h"

#include "shorts.h"
#include "tile.h"

namespace tokenloom {
namespace {

// Cuts rows into tiles of nearly equal height, which share the fetching of the next panel.
template <int MOST, class Tile>
INLINE void for_each_tile(int count, const void* next, int64_t step_bytes, Tile tile) {
    const int tiles = int(divide_up(count, MOST));
    Prefetcher ahead{static_cast<const char*>(next), step_bytes / tiles};
    for (int t = 0, first = 0; t < tiles; t++) {
        const int height = (count - first) / (tiles - t);
        with_constant<MOST>(height, [&]<int N>() { tile.template operator()<N>(first, ahead); });
        first += height;
    }
}

template <class FileBlock>
struct Quantised final : WeightType {
    static constexpr Format F = FileBlock::FORMAT;
    using Block = PanelBlock<F>;
    using Expanded = PanelBlock<expanded(F)>;

    static constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 4;
    // Plain nibbles are too quick to unpack for it to be worth doing once for many tiles.
    static constexpr bool EXPANDS = F.bits == 5 || F.bits == 6 || F.table != Table::NONE;
    static constexpr int EXPAND_FROM_ROWS = TILE_ROWS * (TILE_ROWS - 1);  // no tile is then short

    size_t panel_bytes(int64_t width) const override { return width / F.block * sizeof(Block); }

    void pack(const char* rows, int count, int64_t width, void* panel) const override {
        const int64_t blocks = width / F.block;
        for (int64_t b = 0; b < blocks; b++) {
            for (int row = 0; row < count; row++) {
                Unpacked unpacked;
                reinterpret_cast<const FileBlock*>(rows)[row * blocks + b].unpack(unpacked);
                static_cast<Block*>(panel)[b].set_row(row, unpacked);
            }
        }
    }

    void get_row(const void* panel, int row, int64_t width, float* to) const override {
        for (int64_t b = 0; b < width / F.block; b++) {
            static_cast<const Block*>(panel)[b].get_row(row, to + b * F.block);
        }
    }

    size_t activation_bytes(int64_t width) const override {
        return width / F.block * sizeof(Activations<F>);
    }

    void prepare(const float* x, int64_t width, void* to) const override {
        for (int64_t b = 0; b < width / F.block; b++) {
            static_cast<Activations<F>*>(to)[b].set(x + b * F.block);
        }
    }

    size_t scratch_bytes(int64_t width) const override {
        return EXPANDS ? width / F.block * sizeof(Expanded) : 0;
    }

    void multiply(const void* panel, const void* next, int64_t width, const Row* rows, int count,
                  Columns columns, void* scratch) const override {
        const int64_t blocks = width / F.block, step_bytes = sizeof(Block) / F.groups;
        const auto* packed = static_cast<const Block*>(panel);
        auto* bytes = static_cast<Expanded*>(scratch);
        const bool expands = EXPANDS && count >= EXPAND_FROM_ROWS;
        for (int64_t b = 0; expands && b < blocks; b++) expand(packed[b], bytes[b]);
        for_each_tile<TILE_ROWS>(count, next, step_bytes, [&]<int N>(int first, Prefetcher& ahead) {
            if constexpr (EXPANDS && N >= TILE_ROWS - 1) {
                if (expands)
                    return quantised_tile<F, N>(bytes, blocks, rows + first, columns, ahead);
            }
            quantised_tile<F, N>(packed, blocks, rows + first, columns, ahead);
        });
    }
};

template <class Half>
struct Halves final : WeightType {
    size_t panel_bytes(int64_t width) const override { return width * PANEL * sizeof(uint16_t); }

    void pack(const char* rows, int count, int64_t width, void* panel) const override {
        const auto* from = reinterpret_cast<const uint16_t*>(rows);
        for (int64_t run = 0; run < width; run += 32) {  // a cache line of each row at a time
            for (int row = 0; row < count; row++) {
                for (int64_t k = run; k < std::min(width, run + 32); k++) {
                    static_cast<uint16_t*>(panel)[k * PANEL + row] = from[row * width + k];
                }
            }
        }
    }

    void get_row(const void* panel, int row, int64_t width, float* to) const override {
        const uint16_t* from = static_cast<const uint16_t*>(panel) + row - row % LANES;
        for (int64_t k = 0; k < width; k++) to[k] = Half::read(from + k * PANEL)[row % LANES];
    }

    size_t activation_bytes(int64_t) const override { return 0; }
    void prepare(const float*, int64_t, void*) const override {}
    size_t scratch_bytes(int64_t) const override { return 0; }

    void multiply(const void* panel, const void* next, int64_t width, const Row* rows, int count,
                  Columns columns, void*) const override {
        const auto* weights = static_cast<const uint16_t*>(panel);
        const auto step_bytes = int64_t(panel_bytes(HALF_RUN));
        for_each_tile<6>(count, next, step_bytes, [&]<int N>(int first, Prefetcher& ahead) {
            half_tile<Half, N>(weights, width, rows + first, columns, ahead);
        });
    }
};

// 16-bit floats as 16-bit integers, for an encoder, whose products have many rows.
template <class Half>
struct RoundedHalves final : WeightType {
    size_t panel_bytes(int64_t width) const override {
        return PANEL * (sizeof(float) + padded_width(width) * sizeof(int16_t));
    }

    void pack(const char* rows, int count, int64_t width, void* panel) const override {
        const int64_t padded = padded_width(width);
        std::vector<uint16_t> halves(padded);
        std::vector<float> floats(padded);
        std::vector<int16_t> shorts(padded);
        auto* pairs = static_cast<uint32_t*>(panel) + PANEL;
        for (int row = 0; row < count; row++) {
            std::memcpy(halves.data(), rows + row * width * 2, width * 2);
            for (int64_t k = 0; k < padded; k += LANES) store(&floats[k], Half::read(&halves[k]));
            static_cast<float*>(panel)[row] = round_to_shorts(floats.data(), padded, shorts.data());
            for (int64_t k = 0; k < padded / 2; k++) {
                pairs[k * PANEL + row] = load<uint32_t>(&shorts[2 * k]);
            }
        }
    }

    void get_row(const void* panel, int row, int64_t width, float* to) const override {
        const auto* steps = static_cast<const float*>(panel);
        const auto* shorts = reinterpret_cast<const int16_t*>(steps + PANEL + row);
        for (int64_t k = 0; k < width; k++) {
            to[k] = steps[row] * float(load<int16_t>(shorts + k / 2 * 2 * PANEL + k % 2));
        }
    }

    size_t activation_bytes(int64_t width) const override {
        return round_up(padded_width(width) * 2 + 4, CACHE_LINE);
    }

    void prepare(const float* x, int64_t width, void* to) const override {
        auto* shorts = static_cast<int16_t*>(to);
        store(shorts + padded_width(width), round_to_shorts(x, width, shorts));
    }

    size_t scratch_bytes(int64_t) const override { return 0; }

    void multiply(const void* panel, const void* next, int64_t width, const Row* rows, int count,
                  Columns columns, void*) const override {
        const int64_t step_bytes = PAIRS_RUN * PANEL * 4;
        for_each_tile<6>(count, next, step_bytes, [&]<int N>(int first, Prefetcher& ahead) {
            shorts_tile<N>(static_cast<const char*>(panel), width, rows + first, columns, ahead);
        });
    }
};

template <class T>
constexpr T INSTANCE{};

}  // namespace

const WeightType* weight_type(Type type, bool rounds_halves) {
    if (rounds_halves && type == Type::F16) return &INSTANCE<RoundedHalves<F16>>;
    if (rounds_halves && type == Type::BF16) return &INSTANCE<RoundedHalves<BF16>>;
    switch (type) {
        case Type::F16: return &INSTANCE<Halves<F16>>;
        case Type::BF16: return &INSTANCE<Halves<BF16>>;
        case Type::Q8_0: return &INSTANCE<Quantised<Q8_0>>;
        case Type::Q4_0: return &INSTANCE<Quantised<Q4_0>>;
        case Type::Q5_0: return &INSTANCE<Quantised<Q5_0>>;
        case Type::Q4_K: return &INSTANCE<Quantised<Q4_K>>;
        case Type::Q5_K: return &INSTANCE<Quantised<Q5_K>>;
        case Type::Q6_K: return &INSTANCE<Quantised<Q6_K>>;
        case Type::IQ4_NL: return &INSTANCE<Quantised<IQ4_NL>>;
        case Type::IQ4_XS: return &INSTANCE<Quantised<IQ4_XS>>;
        case Type::MXFP4: return &INSTANCE<Quantised<MXFP4>>;
        default: return nullptr;
    }
}

}  // namespace tokenloom
