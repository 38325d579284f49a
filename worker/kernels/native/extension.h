// What Python calls to plug the kernels in.
#pragma once

#include "ggml.h"

namespace tokenloom {

struct AdaptedStep;

using WantsWeights = bool (*)(const char* name);

#pragma GCC visibility push(default)
extern "C" {

size_t tokenloom_tensor_size();
// Once, and before any model loads: llama.cpp copies the list of buffer types.
BufferType* tokenloom_install(const Ggml* loaded);
// Says which tensors of the models that load from now on go into our layout. Null takes none.
// With `rounds_halves`, 16-bit floats become 16-bit integers.
void tokenloom_take_weights(WantsWeights wants, bool rounds_halves);
// With attention go the other nodes that have no weights.
void tokenloom_take_attention(bool attends);
// Gives the rows of the products from now on their adapters. Null gives none.
void tokenloom_adapt(const AdaptedStep* step);
int64_t tokenloom_attention_count();
}
#pragma GCC visibility pop

}  // namespace tokenloom
