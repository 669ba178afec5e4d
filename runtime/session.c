#include "runtime/session.h"

#include "common/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct session {
    forward pass;
    int32_t *tokens;
    size_t token_capacity;
    uint32_t token_count;
};

session *session_open(const model *source, const forward_options *options, qerror *err) {
    session *self = must_alloc(1, sizeof *self);
    if (forward_open(&self->pass, source, options, source->network.shape.layers, err)) return self;
    session_close(self);
    return NULL;
}

void session_close(session *self) {
    if (!self) return;
    forward_close(&self->pass);
    free(self->tokens);
    free(self);
}

const backend *session_backend(const session *self) {
    return self->pass.device;
}

uint32_t session_context(const session *self) {
    return self->pass.context;
}

uint32_t session_vocabulary(const session *self) {
    return self->pass.model->network.shape.vocabulary;
}

const int32_t *session_tokens(const session *self, uint32_t *count) {
    *count = self->token_count;
    return self->tokens;
}

void session_rewind(session *self, uint32_t count) {
    self->token_count = MIN_OF(self->token_count, count);
}

void session_profile(session *self, double *seconds) {
    self->pass.profile = seconds;
}

bool session_feed(session *self, const int32_t *tokens, size_t count, size_t scored, float *logits, qerror *err) {
    assert(count > 0 && scored <= count);
    forward *pass = &self->pass;
    if (count > pass->context - self->token_count)
        return fail(err, "%zu tokens do not fit the context of %" PRIu32, self->token_count + count, pass->context);
    if (!forward_check_tokens(&pass->model->network.shape, tokens, count, err)) return false;
    size_t unscored = count - scored;
    for (size_t start = 0; start < count; start += pass->max_rows) {
        size_t end = MIN_OF(start + pass->max_rows, count), first_scored = MIN_OF(MAX_OF(start, unscored), end);
        float *rows = first_scored < end ? logits + (first_scored - unscored) * session_vocabulary(self) : NULL;
        forward_begin(pass, (token_batch){tokens + start, (uint32_t)(end - start), self->token_count + (uint32_t)start},
                      1);
        forward_model(pass, (uint32_t)(end - first_scored), rows);
        if (!forward_finish(pass, rows, end - first_scored, err)) return false;
    }
    self->tokens = must_reserve(self->tokens, &self->token_capacity, self->token_count + count, sizeof *tokens);
    memcpy(self->tokens + self->token_count, tokens, count * sizeof *tokens);
    self->token_count += (uint32_t)count;
    return true;
}
