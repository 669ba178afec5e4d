/* A sequence of tokens running through a model. It can branch into several, which then advance in step. */
#pragma once

#include "runtime/forward.h"

enum { MAX_SEQUENCES = 256 };

typedef struct session session;

/* The model must outlive the session. */
session *session_open(const model *source, const forward_options *options, qerror *err);
void session_close(session *self);

const backend *session_backend(const session *self);
const backend *session_offload_backend(const session *self); /* or NULL */
const char *session_device(const session *self);             /* "cpu", "cuda" or "cuda+cpu" */
uint32_t session_context(const session *self);
uint32_t session_vocabulary(const session *self);

/* How many tokens fit the context, and get the same logits fed at once as one by one. */
uint32_t session_room_ahead(const session *self);

/* The tokens of one sequence so far. */
const int32_t *session_tokens(const session *self, uint32_t sequence, uint32_t *count);

/* Forgets all but the first `count` tokens of each sequence. */
void session_rewind(session *self, uint32_t count);

/* For a text that is scored as a whole but fed in parts: under LongRoPE, its length decides the logits of all of them.
 */
void session_expect(session *self, uint32_t length);

/* Appends `count` tokens to the only sequence, and writes the logits of the last `scored` of them as [scored,
 * vocabulary]. Fails on an id outside the vocabulary, on more tokens than the context holds, on damaged weights and on
 * logits that are not finite. Only tokens well before the scored ones may be coarse.
 *
 * If `logits` is NULL, those of a batch of tokens stay for session_pick(), which may be the first to see a failure. */
bool session_feed(session *self, const int32_t *tokens, size_t count, size_t scored, float *logits, qerror *err);

/* The same for tokens that each get the logits of a step of decoding, for session_pick(). */
bool session_feed_guesses(session *self, const int32_t *tokens, size_t count, qerror *err);

/* Leaves `sequences` copies of the first sequence, at most as many as the options named. */
void session_branch(session *self, uint32_t sequences);

/* Ends a sequence. The last one takes its number. */
void session_drop(session *self, uint32_t sequence);

/* Appends one token to each sequence, and writes [sequences, vocabulary]. Otherwise it is as session_feed(). */
bool session_step(session *self, const int32_t *tokens, float *logits, qerror *err);

/* Chooses tokens from the logits that the last feed or step left. */
bool session_pick(session *self, const pick_request *requests, uint32_t count, int32_t *tokens, qerror *err);

/* While `seconds` is not NULL, each operation is waited for and its time is added to seconds[its work_kind]. */
void session_profile(session *self, double *seconds);
