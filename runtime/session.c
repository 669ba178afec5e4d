#include "runtime/session.h"

#include "common/memory.h"
#include "runtime/tokenizer/tokenizer.h"

#include <inttypes.h>
#include <stdlib.h>

struct session {
    forward pass;
    token_list texts[MAX_SEQUENCES]; /* all of one length */
    uint32_t sequences, expected_length;
};

session *session_open(const model *source, const forward_options *options, qerror *err) {
    assert(options->sequences <= MAX_SEQUENCES);
    session *self = must_alloc(1, sizeof *self);
    self->sequences = 1;
    if (forward_open(&self->pass, source, options, source->network.shape.layers * MAX_OF(options->sequences, 1), err))
        return self;
    session_close(self);
    return NULL;
}

void session_close(session *self) {
    if (!self) return;
    forward_close(&self->pass);
    for (size_t i = 0; i < MAX_SEQUENCES; i++)
        token_list_free(&self->texts[i]);
    free(self);
}

const backend *session_backend(const session *self) {
    return self->pass.device;
}

const backend *session_offload_backend(const session *self) {
    return self->pass.offload ? self->pass.offload->device : NULL;
}

const char *session_device(const session *self) {
    return self->pass.offload ? "cuda+cpu" : self->pass.device->device;
}

uint32_t session_context(const session *self) {
    return self->pass.context;
}

uint32_t session_vocabulary(const session *self) {
    return self->pass.model->network.shape.vocabulary;
}

static uint32_t length_of(const session *self) {
    return (uint32_t)self->texts[0].count;
}

uint32_t session_room_ahead(const session *self) {
    uint32_t length = length_of(self), short_context = self->pass.model->network.shape.short_context;
    return MIN_OF(self->pass.context, length < short_context ? short_context : UINT32_MAX) - length;
}

const int32_t *session_tokens(const session *self, uint32_t sequence, uint32_t *count) {
    *count = length_of(self);
    return self->texts[sequence].ids;
}

void session_rewind(session *self, uint32_t count) {
    for (size_t i = 0; i < self->sequences; i++)
        self->texts[i].count = MIN_OF(self->texts[i].count, count);
}

void session_expect(session *self, uint32_t length) {
    self->expected_length = length;
}

void session_profile(session *self, double *seconds) {
    self->pass.profile = seconds;
}

static bool check_tokens(const session *self, const int32_t *tokens, size_t count, qerror *err) {
    const forward *pass = &self->pass;
    if (count > pass->context - length_of(self))
        return fail(err, "%zu tokens do not fit the context of %" PRIu32, length_of(self) + count, pass->context);
    return forward_check_tokens(&pass->model->network.shape, tokens, count * self->sequences, err);
}

/* A device that picks tokens itself is not waited for until it has. */
static bool finish_batch(forward *pass, const float *logits, size_t scored, qerror *err) {
    if (scored && !logits && pass->device->ops->pick) return true;
    return forward_finish(pass, logits, logits ? scored : 0, err);
}

/* Runs any number of tokens of one sequence, and scores the last ones. */
static bool run_tokens(session *self, token_batch all, size_t scored, float *logits, qerror *err) {
    forward *pass = &self->pass;
    size_t count = all.count;
    size_t unscored = count - scored, step = DIV_UP(count, DIV_UP(count, pass->max_rows)); /* no batch is left tiny */
    for (size_t start = 0; start < count; start += step) {
        size_t end = MIN_OF(start + step, count), first_scored = MIN_OF(MAX_OF(start, unscored), end);
        size_t distant = unscored - MIN_OF(unscored, start + FINE_TOKENS);
        float *rows =
            logits && first_scored < end ? logits + (first_scored - unscored) * session_vocabulary(self) : NULL;
        forward_begin(pass, (token_batch){all.tokens + start, (uint32_t)(end - start), all.position + (uint32_t)start,
                                          1, all.is_decoding});
        forward_model(pass, (uint32_t)MIN_OF(distant, end - start), (uint32_t)(end - first_scored), rows);
        if (!finish_batch(pass, rows, end - first_scored, err)) return false;
    }
    return true;
}

/* Where the text's length chooses the table for RoPE and the choice changes, all that is cached is made anew. */
static bool prepare_caches(session *self, size_t count, qerror *err) {
    forward *pass = &self->pass;
    uint32_t length = length_of(self), cached_for = pass->text_length;
    pass->text_length = MAX_OF(length + (uint32_t)count, self->expected_length);
    if (!length || forward_shares_keys(&pass->model->network.shape, cached_for, pass->text_length)) return true;
    bool ok = true;
    for (; ok && pass->first_sequence < self->sequences; pass->first_sequence++)
        ok = run_tokens(self, (token_batch){self->texts[pass->first_sequence].ids, length, .sequences = 1}, 0, NULL,
                        err);
    pass->first_sequence = 0;
    return ok;
}

static bool feed(session *self, const int32_t *tokens, size_t count, bool is_decoding, size_t scored, float *logits,
                 qerror *err) {
    assert(self->sequences == 1 && count > 0 && scored <= count);
    if (!check_tokens(self, tokens, count, err) || !prepare_caches(self, count, err) ||
        !run_tokens(self, (token_batch){tokens, (uint32_t)count, length_of(self), 1, is_decoding}, scored, logits, err))
        return false;
    token_list_extend(&self->texts[0], tokens, count);
    return true;
}

bool session_feed(session *self, const int32_t *tokens, size_t count, size_t scored, float *logits, qerror *err) {
    return feed(self, tokens, count, count == 1, scored, logits, err);
}

bool session_feed_guesses(session *self, const int32_t *tokens, size_t count, qerror *err) {
    return feed(self, tokens, count, true, count, NULL, err);
}

static void copy_sequence(session *self, uint32_t to, uint32_t from) {
    if (to == from) return;
    forward_copy_sequence(&self->pass, to, from, length_of(self));
    self->texts[to].count = 0;
    token_list_extend(&self->texts[to], self->texts[from].ids, self->texts[from].count);
}

void session_branch(session *self, uint32_t sequences) {
    assert(sequences * self->pass.model->network.shape.layers <= self->pass.device_shape.layers);
    for (self->sequences = 1; self->sequences < sequences; self->sequences++)
        copy_sequence(self, self->sequences, 0);
}

void session_drop(session *self, uint32_t sequence) {
    assert(sequence < self->sequences && self->sequences > 1);
    copy_sequence(self, sequence, --self->sequences);
}

bool session_step(session *self, const int32_t *tokens, float *logits, qerror *err) {
    if (!check_tokens(self, tokens, 1, err) || !prepare_caches(self, 1, err)) return false;
    forward_begin(&self->pass, (token_batch){tokens, 1, length_of(self), self->sequences, .is_decoding = true});
    forward_model(&self->pass, 0, self->sequences, logits);
    if (!finish_batch(&self->pass, logits, self->sequences, err)) return false;
    for (size_t i = 0; i < self->sequences; i++)
        token_list_append(&self->texts[i], tokens[i]);
    return true;
}

bool session_pick(session *self, const pick_request *requests, uint32_t count, int32_t *tokens, qerror *err) {
    return forward_pick(&self->pass, requests, count, tokens, err);
}
