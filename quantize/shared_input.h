/* Which matrices share an input, what they ask of it, and where the inverse of that input's AWQ scales can go. From
 * headers alone. */
#pragma once

#include "quantize/inventory.h"

typedef enum {
    SCALES_UNUSED,      /* no reader asks for AWQ, the matrix is an embedding too, or nothing could undo them */
    SCALES_IN_PRODUCER, /* folded into the norm or the rows that make the input, and their bias */
    SCALES_AT_RUN_TIME, /* kept as the one reader's column scales */
} scale_home;

typedef struct {
    uint32_t channels; /* 0 if the layer has no such input */

    /* The first readers get every token that the input has. After them may come the experts' first halves. */
    uint32_t reader_count, direct_count;
    decoder_module direct[2 * MAX_LINEAR_PARTS];
    const expert *experts;

    bool uses_awq, uses_gptq, has_open_scheme; /* each of any reader */
    scale_home home;
    bool powers_of_two; /* a reader is stored as floats, which only such scales leave exact */

    /* Each row of the producer from `first_row` on makes `copies` channels, `run` apart: a value head serves several
     * query heads. */
    decoder_module producer;
    uint32_t first_row, run, copies;
} shared_input;

decoder_module input_reader(const shared_input *input, uint32_t index);

/* The network's layers and its head; 0 without a network. */
static inline uint32_t layers_and_head(const inventory *stock) {
    return stock->is_runnable ? stock->network.shape.layers + 1 : 0;
}

/* A layer's inputs are numbered as runtime/forward.h does it. The head has one. */
uint32_t layer_input_count(const inventory *stock, uint32_t layer);
shared_input layer_input(const inventory *stock, uint32_t layer, uint32_t index);

/* The input of a matrix outside the network, where nothing is known of what makes it or shares it. */
shared_input lone_input(const inventory *stock, size_t index, uint32_t slice);

/* Counted from `first_row`. */
static inline size_t awq_row_of_channel(const shared_input *input, size_t channel) {
    return channel / input->run / input->copies * input->run + channel % input->run;
}

/* After plan_schemes(): makes room for column scales, and widens to F32 the vectors that scales are folded into. */
bool awq_plan_storage(inventory *stock, qerror *err);
