/* The forward pass, written once over a back end's operations: a batch of tokens through the whole model, or through
 * one piece of it. Operations may return before they are done; forward_finish() reports their failures. */
#pragma once

#include "runtime/network_plan.h"
#include "runtime/routing.h"
#include "runtime/sampler.h"

typedef backend *backend_opener(const backend_config *config, qerror *err);

typedef struct {
    backend_opener *open_backend;
    uint32_t context; /* 0 for the model's own */
    cache_kind cache;
    uint8_t *cache_memory; /* as in backend_config */
    uint32_t sequences;    /* the most that a session runs side by side; 0 is 1 */
    bool allows_coarse;    /* lets the back end round to 8 bits where the logits hardly feel it; see forward_model() */

    /* forward_model() runs this many of the first layers on a second back end, which holds their weights alone. */
    uint32_t offloaded_layers;
    backend_opener *open_offload;
} forward_options;

/* Attention dwells on the first tokens of a text and on the latest, so a session keeps this many of each fine. */
enum { FINE_TOKENS = 6 };

/* The kinds of operation that a profile tells apart. The first four are a layer's stages; experts count as MLPs. */
typedef enum { WORK_ATTENTION = LAYER_STAGES, WORK_ROUTING, WORK_EMBEDDING, WORK_HEAD, WORK_KINDS } work_kind;

extern const char *const work_kind_names[WORK_KINDS];

/* A layer's inputs are numbered: those of its stages, by role, and then that of each expert's second half. */
enum { FIRST_EXPERT_INPUT = LAYER_STAGES };

/* Sees each of those: before its norm, and in the back end's memory. */
typedef struct {
    void (*see)(void *context, uint32_t input, norm_vectors norm, const float *rows, uint32_t count);
    void *context;
} stage_observer;

/* It must stay where it was opened. */
typedef struct forward {
    const model *model;
    backend *device;
    uint32_t context;
    uint32_t max_rows; /* of a batch */
    float *hidden;     /* in the back end's memory: the state of each row between two layers */
    network_plan plan;
    struct forward *offload; /* or NULL */
    uint32_t offloaded_layers;

    /* The caller may set these. */
    uint32_t text_length;    /* of the whole text, if it goes on after the batch: it may choose the table for RoPE */
    uint32_t first_sequence; /* whose cache the batch's first sequence uses in forward_model() */
    stage_observer observer;
    double *profile; /* each operation is then waited for, and its seconds added to profile[its work_kind] */

    decoder_shape device_shape;
    float *qkv, *attended, *mlp, *branch, *logits;
    float *router_logits, *expert_rows;
    routing routes;
    projection_call *calls; /* one for each expert, the shared one too */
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

/* Whether two texts of these lengths get the same keys at the positions that they share. */
static inline bool forward_shares_keys(const decoder_shape *shape, size_t length, size_t other_length) {
    return !shape->short_context || (length > shape->short_context) == (other_length > shape->short_context);
}

/* Names the rows of the calls below. */
void forward_begin(forward *self, token_batch batch);
void forward_embed(forward *self);

/* Sequence s uses the cache first_cache + s. Every row is cached, but only those from `first_wanted` on get the
 * layer's output. */
void forward_layer(forward *self, uint32_t index, uint32_t first_cache, uint32_t first_wanted);

/* Writes [count, vocabulary] to host memory. If `logits` is NULL, up to logit_rows stay for forward_pick(). */
void forward_head(forward *self, uint32_t first_row, uint32_t count, float *logits);

/* All three, for the logits of the last `scored` rows. The caches are divided evenly among the layers, and several
 * sequences bring one token each. If the options allow it, the first `rough` rows and the layers' tables are coarse,
 * except for the first FINE_TOKENS of a text. */
void forward_model(forward *self, uint32_t rough, uint32_t scored, float *logits);

/* Copies the first positions of every layer's cache from one sequence to another. */
void forward_copy_sequence(forward *self, uint32_t to, uint32_t from, uint32_t positions);

typedef struct {
    uint32_t row; /* of the logits */
    sampler *sampler;
    const int32_t *history;
    size_t history_count;
} pick_request;

/* Chooses a token for each request. Waits and fails as forward_finish() does. */
bool forward_pick(forward *self, const pick_request *requests, uint32_t count, int32_t *tokens, qerror *err);

/* Waits. Fails on damaged weights, and if any of the `rows` of logits is not finite. */
bool forward_finish(forward *self, const float *logits, size_t rows, qerror *err);
