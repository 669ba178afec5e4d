/* One sequence of tokens running through a model: the forward pass, written once over a back end's operations. */
#pragma once

#include "runtime/backend.h"
#include "runtime/model.h"

typedef backend *backend_opener(const backend_config *config, qerror *err);

typedef struct {
    backend_opener *open_backend;
    uint32_t context; /* 0 for the model's own */
    cache_kind cache;
} session_options;

/* The kinds of operation that a profile tells apart. The first four are a layer's stages. */
typedef enum { WORK_ATTENTION = LAYER_STAGES, WORK_EMBEDDING, WORK_HEAD, WORK_KINDS } work_kind;

extern const char *const work_kind_names[WORK_KINDS];

typedef struct session session;

/* The model must outlive the session. */
session *session_open(const model *source, const session_options *options, qerror *err);
void session_close(session *self);

const backend *session_backend(const session *self);
uint32_t session_context(const session *self);
uint32_t session_vocabulary(const session *self);

/* The tokens fed so far. */
const int32_t *session_tokens(const session *self, uint32_t *count);

/* Forgets all but the first `count` tokens. */
void session_rewind(session *self, uint32_t count);

/* Appends `count` tokens, and writes the logits of the last `scored` of them as [scored, vocabulary]. Fails on an id
 * outside the vocabulary, on more tokens than the context holds, on damaged weights and on logits that are not finite.
 */
bool session_feed(session *self, const int32_t *tokens, size_t count, size_t scored, float *logits, qerror *err);

/* While `seconds` is not NULL, each operation is waited for and its time is added to seconds[its work_kind]. */
void session_profile(session *self, double *seconds);
