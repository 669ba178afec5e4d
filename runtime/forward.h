/* The forward pass, written once over a back end's operations: a batch of tokens through the whole model, or through
 * one piece of it. Operations may return before they are done; forward_finish() reports their failures. */
#pragma once

#include "runtime/backend.h"
#include "runtime/model.h"

typedef backend *backend_opener(const backend_config *config, qerror *err);

typedef struct {
    backend_opener *open_backend;
    uint32_t context; /* 0 for the model's own */
    cache_kind cache;
    uint8_t *cache_memory; /* as in backend_config */
    uint32_t sequences;    /* the most that a session runs side by side; 0 is 1 */
    bool allows_coarse;    /* lets the back end round to 8 bits where the logits hardly feel it; see forward_model() */
} forward_options;

/* Attention dwells on the first tokens of a text and on the latest, so a session keeps this many of each fine. */
enum { FINE_TOKENS = 6 };

/* The kinds of operation that a profile tells apart. The first four are a layer's stages. */
typedef enum { WORK_ATTENTION = LAYER_STAGES, WORK_EMBEDDING, WORK_HEAD, WORK_KINDS } work_kind;

extern const char *const work_kind_names[WORK_KINDS];

/* Sees the input of each stage of a layer: before its norm, and in the back end's memory. */
typedef struct {
    void (*see)(void *context, stage_role role, const projection *what, const float *rows, uint32_t count);
    void *context;
} stage_observer;

typedef struct {
    projection stages[LAYER_STAGES];
} layer_plan;

/* It must stay where it was opened. */
typedef struct {
    const model *model;
    backend *device;
    uint32_t context;
    uint32_t max_rows; /* of a batch */
    float *hidden;     /* in the back end's memory: the state of each row between two layers */
    projection head;

    stage_observer observer; /* the caller may set these two */
    double *profile;         /* each operation is then waited for, and its seconds added to profile[its work_kind] */

    decoder_shape device_shape;
    layer_plan *layers;
    float *qkv, *attended, *mlp, *logits;
    uint32_t logit_rows;
    bool allows_coarse;
    token_batch batch;
    row_range coarse; /* this and the next are the batch's, as in `projection` */
    uint32_t coarse_table_rows;
    double profile_clock;
} forward;

/* Each of the `caches` holds the keys and values of one layer for one sequence. The model must outlive the pass. Close
 * it either way. */
bool forward_open(forward *self, const model *source, const forward_options *options, uint32_t caches, qerror *err);
void forward_close(forward *self);

bool forward_check_tokens(const decoder_shape *shape, const int32_t *tokens, size_t count, qerror *err);

/* Names the rows of the calls below. */
void forward_begin(forward *self, token_batch batch);
void forward_embed(forward *self);

/* Sequence s uses the cache first_cache + s. Every row is cached, but only those from `first_wanted` on get the
 * layer's output. */
void forward_layer(forward *self, uint32_t layer, uint32_t first_cache, uint32_t first_wanted);

/* Writes [count, vocabulary] to host memory. */
void forward_head(forward *self, uint32_t first_row, uint32_t count, float *logits);

/* All three, for the logits of the last `scored` rows. The caches are divided evenly among the layers, and several
 * sequences bring one token each. If the options allow it, the first `rough` rows and the layers' tables are coarse,
 * except for the first FINE_TOKENS of a text. */
void forward_model(forward *self, uint32_t rough, uint32_t scored, float *logits);

/* Copies the first positions of every layer's cache from one sequence to another. */
void forward_copy_sequence(forward *self, uint32_t to, uint32_t from, uint32_t positions);

/* Waits. Fails on damaged weights, and if any of the `rows` of logits is not finite. */
bool forward_finish(forward *self, const float *logits, size_t rows, qerror *err);
