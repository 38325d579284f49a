#include "attention_plan.h"

#include <algorithm>
#include <bit>

#include "simd.h"

namespace tokenloom {
namespace {

constexpr uint16_t HIDDEN = 0xFC00;  // minus infinity as a half
constexpr uint64_t FOUR_HIDDEN = HIDDEN * 0x0001000100010001ULL;
constexpr int READ_COST = 3;  // of a cell, in tokens that attend to it

struct SeenCell {
    uint64_t tokens;
    int64_t cell;  // counted through all streams

    // A set comes before its subsets.
    bool operator<(const SeenCell& other) const {
        return tokens != other.tokens ? tokens > other.tokens : cell < other.cell;
    }
};

// Adds a token to the sets of the cells that it sees. False if its mask is more than a mask.
bool mark_cells(const Tensor& node, int64_t token, std::vector<uint64_t>& sets,
                std::vector<SeenCell>& seen) {
    const Tensor &q = *node.src[0], &k = *node.src[1], &mask = *node.src[3];
    const int64_t slice = token / q.ne[1], first = slice / (q.ne[3] / k.ne[3]) * k.ne[1];
    const int32_t* list = node.src[5] ? node.src[5]->row<int32_t>(slice) : nullptr;
    const int64_t columns = list ? node.src[5]->ne[0] : k.ne[1];
    const uint16_t* row = mask.row<uint16_t>(token % q.ne[1], 0, slice % mask.ne[3]);
    const uint64_t bit = 1ULL << token % BLOCK_TOKENS;
    for (int64_t column = 0; column < columns; column++) {
        if (row[column] == HIDDEN) {
            while (column + 4 < columns && load<uint64_t>(row + column + 1) == FOUR_HIDDEN) {
                column += 4;
            }
            continue;
        }
        if (row[column] & 0x7FFF) return false;
        const int64_t cell = list ? list[column] : column;
        if (cell < 0) continue;
        if (!sets[first + cell]) seen.push_back({0, first + cell});
        sets[first + cell] |= bit;
    }
    return true;
}

// Without a mask, as in an image's encoder, a token sees every cell of its slice.
void see_all(const Tensor& node, const TokenBlock& block, std::vector<SeenCell>& seen) {
    const Tensor &q = *node.src[0], &k = *node.src[1];
    const int64_t sharing = q.ne[1] * (q.ne[3] / k.ne[3]);  // tokens with the same cells
    for (int64_t first = 0, count = 0; first < block.tokens; first += count) {
        const int64_t token = block.first_token + first;
        count = std::min(block.tokens - first, sharing - token % sharing);
        const uint64_t tokens = ~0ULL >> (BLOCK_TOKENS - count) << first;
        for (int64_t cell = 0; cell < k.ne[1]; cell++) {
            seen.push_back({tokens, token / sharing * k.ne[1] + cell});
        }
    }
}

// Each cell of a tile is seen by a subset of those who see the one before. So every token sees
// the tile's first so many cells, and no mask is needed.
void cut_tiles(const std::vector<SeenCell>& seen, int64_t stream_cells, TokenBlock& block) {
    for (size_t next = 0; next < seen.size();) {
        CellTile& tile = block.tiles.emplace_back();
        tile.stream = int(seen[next].cell / stream_cells);
        tile.cost_before = block.cost;
        for (uint64_t viewers = seen[next].tokens; viewers;) {
            tile.cells[tile.cell_count++] = int32_t(seen[next++].cell - tile.stream * stream_cells);
            block.cost += READ_COST + std::popcount(viewers);
            const bool goes_on = next < seen.size() && tile.cell_count < TILE_CELLS &&
                                 !(seen[next].tokens & ~viewers);
            const uint64_t staying = goes_on ? seen[next].tokens : 0;
            for (uint64_t leaving = viewers & ~staying; leaving; leaving &= leaving - 1) {
                tile.viewers[tile.viewer_count++] = {uint8_t(std::countr_zero(leaving)),
                                                     uint8_t(tile.cell_count)};
            }
            viewers = staying;
        }
    }
}

}  // namespace

void AttentionPlan::build(const Tensor& node) {
    const Tensor &q = *node.src[0], &k = *node.src[1];
    const int64_t tokens = q.ne[1] * q.ne[3];
    thread_local std::vector<uint64_t> sets;  // all zero between uses, and so never cleared
    thread_local std::vector<SeenCell> seen;
    sets.resize(std::max<size_t>(sets.size(), k.ne[1] * k.ne[3]));
    blocks.resize(divide_up(tokens, BLOCK_TOKENS));
    is_usable = true;
    for (int64_t first = 0; first < tokens && is_usable; first += BLOCK_TOKENS) {
        TokenBlock& block = blocks[first / BLOCK_TOKENS];
        block.first_token = first;
        block.tokens = std::min<int64_t>(BLOCK_TOKENS, tokens - first);
        block.cost = 0;
        block.tiles.clear();
        seen.clear();
        if (node.src[3]) {
            for (int64_t token = first; token < first + block.tokens; token++) {
                is_usable &= mark_cells(node, token, sets, seen);
            }
            for (SeenCell& each : seen) each.tokens = std::exchange(sets[each.cell], 0);
        } else {
            see_all(node, block, seen);
        }
        if (!std::is_sorted(seen.begin(), seen.end())) std::sort(seen.begin(), seen.end());
        cut_tiles(seen, k.ne[1], block);
    }
}

}  // namespace tokenloom
