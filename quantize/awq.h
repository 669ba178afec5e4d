/* Packs tensors under AWQ, given what is known of their inputs: searches the scales, folds them, clips and writes. */
#pragma once

#include "quantize/awq_plan.h"
#include "quantize/stream.h"

/* What had to be made up for one item's input. */
typedef struct {
    uint32_t dead_channels;
    uint32_t unreached_slices; /* that no token reached */
} awq_gaps;

typedef struct {
    inventory *stock;
    const host_math *math;
    destination to;
    awq_gaps *gaps; /* one for each item */
} awq_job;

/* Writes the items of a layer; with `layer` one past the last, the rest of the network. `stats` has one for each input,
 * which may be empty if the input does not use AWQ, and is changed. */
bool awq_pack_layer(const awq_job *job, uint32_t layer, input_stats *stats, qerror *err);

/* Writes one matrix of an item outside the network. */
bool awq_pack_slice(const awq_job *job, size_t index, uint32_t slice, input_stats *stats, error_sums *errors,
                    qerror *err);
