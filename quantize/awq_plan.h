/* Which matrices share an input, and where the inverse of that input's AWQ scales can go. From headers alone. */
#pragma once

#include "quantize/inventory.h"

typedef enum {
    SCALES_UNUSED,      /* no reader asks for AWQ, or the matrix is an embedding too */
    SCALES_IN_PRODUCER, /* folded into the norm or the rows that make the input, and their bias */
    SCALES_AT_RUN_TIME, /* kept as the one reader's column scales */
} scale_home;

typedef struct {
    uint32_t channels, reader_count;
    size_t readers[MAX_LINEAR_PARTS]; /* items */
    bool uses_awq;
    scale_home home;
    bool powers_of_two; /* a reader is stored as floats, which only such scales leave exact */

    /* Each row of the producer from `first_row` on makes `copies` channels, `run` apart: a value head serves several
     * query heads. */
    module producer;
    uint32_t first_row, run, copies;
} awq_input;

/* The input of a layer's stage; with `layer` one past the last, that of the head. */
awq_input awq_stage_input(const inventory *stock, uint32_t layer, stage_role role);

/* The input of a matrix outside the network, where nothing is known of what makes it or shares it. */
awq_input awq_lone_input(const inventory *stock, size_t index);

/* The network's layers and its head; 0 without a network. */
static inline uint32_t awq_layer_count(const inventory *stock) {
    return stock->is_runnable ? stock->network.shape.layers + 1 : 0;
}

static inline stage_role awq_stage_count(const inventory *stock, uint32_t layer) {
    return layer < stock->network.shape.layers ? LAYER_STAGES : 1;
}

/* Counted from `first_row`. */
static inline size_t awq_row_of_channel(const awq_input *input, size_t channel) {
    return channel / input->run / input->copies * input->run + channel % input->run;
}

/* After plan_schemes(): makes room for column scales, and widens to F32 the vectors that scales are folded into. */
bool awq_plan_storage(inventory *stock, qerror *err);

bool awq_is_used(const inventory *stock);
