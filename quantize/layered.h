/* Runs many tokens through the runtime's forward pass on the CPU, all of them through one layer before the next. Only
 * that layer's weights and one sequence's cache are in memory. */
#pragma once

#include "common/progress.h"
#include "quantize/inventory.h"
#include "runtime/forward.h"

/* Sequences of `length` tokens, end to end. The last may be shorter. */
typedef struct {
    const int32_t *ids;
    size_t count;
    uint32_t length;
} token_runs;

/* A zeroed one is closed. An open one must stay where it is. */
typedef struct {
    forward pass;
    float *hidden; /* [tokens, width]: the state between two layers */
    model model;

    /* For a source: its tensors as floats, where the matrices of all layers take turns at one place. */
    inventory floats;
    uint8_t *memory;
    size_t shared_offset, memory_bytes;
} layered_model;

/* Each makes room for runs as many and as long as `most`. Close the model either way. */
bool layered_open_source(layered_model *self, const checkpoint *source, token_runs most, qerror *err);
bool layered_open_source_on(layered_model *self, backend_opener *open_backend, const checkpoint *source,
                            token_runs most, qerror *err);

/* `bytes` holds the network's tensors at their offsets. `name` leads errors. */
bool layered_open_packed(layered_model *self, const decoder *network, uint8_t *bytes, const char *name, token_runs most,
                         qerror *err);
void layered_close(layered_model *self);

/* About the most memory that a source takes, apart from its head. */
uint64_t layered_memory_bytes(const inventory *stock, size_t tokens);

bool layered_embed(layered_model *self, token_runs runs, qerror *err);

/* One row of a source's token embedding. */
bool layered_read_embedding(const layered_model *self, uint32_t token, float *values, qerror *err);

/* `bar`, which may be NULL, advances by the tokens. */
bool layered_run(layered_model *self, uint32_t layer, token_runs runs, progress *bar, qerror *err);

/* The two halves of that, for a layer that runs more than once. */
bool layered_load(layered_model *self, uint32_t layer, qerror *err);
bool layered_run_loaded(layered_model *self, uint32_t layer, token_runs runs, progress *bar, qerror *err);

/* After the last layer, and once a source's head is loaded: the logits of `count` tokens, at most pass.max_rows. */
bool layered_load_head(layered_model *self, qerror *err);
bool layered_logits(layered_model *self, size_t first_token, uint32_t count, float *logits, qerror *err);
