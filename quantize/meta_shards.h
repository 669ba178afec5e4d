/* Meta splits a model for parallel GPUs: every consolidated.NN.pth has a piece of each matrix, under the same name. */
#pragma once

#include "quantize/source_tensor.h"

/* `tensors` holds those of all the shards, whose files lie in order in one array. Replaces them with whole tensors that
 * read from the pieces, which move into `memory`. */
bool meta_shards_join(source_list *tensors, size_t shard_count, arena *memory, qerror *err);
