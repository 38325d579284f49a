// Which tokens see which KV cells, arranged so that a cell is read once for all who see it.
//
// llama.cpp describes a step as a mask, with or without a list of cells for each sequence. From
// either, the cells are sorted by the set of tokens that see them. That puts every node of the
// tree of shared prefixes in a run of its own, without our being told of the tree.
#pragma once

#include <vector>

#include "ggml.h"

namespace tokenloom {

constexpr int TILE_CELLS = 64;
constexpr int BLOCK_TOKENS = 64;  // a set of them is one word

struct Viewer {
    uint8_t token;  // in its block
    uint8_t cells;  // it sees this many of the tile's first cells
};

struct CellTile {
    int32_t cells[TILE_CELLS];
    Viewer viewers[BLOCK_TOKENS];
    int stream, cell_count, viewer_count;
    int64_t cost_before;  // of the block's earlier tiles
};

struct TokenBlock {
    int64_t first_token, tokens, cost;
    std::vector<CellTile> tiles;
};

struct AttentionPlan {
    std::vector<TokenBlock> blocks;
    bool is_usable = false;  // not if the mask adds anything but 0 and minus infinity

    void build(const Tensor& node);
};

}  // namespace tokenloom
