/* Packs tensors given what is known of their inputs: searches and folds AWQ's scales, and writes each matrix with its
 * clipping or its feedback. */
#pragma once

#include "quantize/shared_input.h"
#include "quantize/stream.h"

/* What had to be made up for one item's input. */
typedef struct {
    uint32_t dead_channels;
    uint32_t unreached_slices; /* that no token reached */
} input_gaps;

typedef struct {
    inventory *stock;
    const host_math *math;
    destination to;
    input_gaps *gaps; /* one for each item */
} layer_packer;

/* Writes the items of a layer; with `layer` one past the last, the rest of the network. `stats` has one for each input,
 * which may be empty if no scheme asks for it, and is changed. */
bool pack_layer(const layer_packer *job, uint32_t layer, input_stats *stats, qerror *err);

/* Writes one matrix of an item outside the network. */
bool pack_lone_slice(const layer_packer *job, size_t index, uint32_t slice, input_stats *stats, error_sums *errors,
                     qerror *err);
