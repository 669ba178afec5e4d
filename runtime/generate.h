/* Continues a prompt, token by token, until something says stop. */
#pragma once

#include "common/memory.h"
#include "runtime/guesser.h"
#include "runtime/reply.h"
#include "runtime/sampler.h"
#include "runtime/session.h"
#include "runtime/tokenizer/tokenizer.h"

#include <signal.h>

/* A model's own defaults, which a caller may then change. */
typedef struct {
    arena memory;
    bool samples; /* false if the model asks for greedy decoding, whatever `sampling` says */
    sampling sampling;
    token_list eos_tokens;
    const char **stops;
    size_t stop_count;
} generation_settings;

/* Leaves room for `extra_stops` more. Free the settings either way. */
bool generation_settings_read(generation_settings *settings, const qfile *file, size_t extra_stops, qerror *err);
void generation_settings_free(generation_settings *settings);

typedef enum { STOP_EOS, STOP_STRING, STOP_LENGTH, STOP_CONTEXT, STOP_INTERRUPTED, STOP_REASONS } stop_reason;

extern const char *const stop_reason_names[STOP_REASONS];

typedef struct {
    session *session;
    uint32_t sequences;         /* different continuations, made side by side */
    sampler *samplers;          /* one for each */
    guesser *guesser;           /* or NULL; it serves a single sequence, and does not change its tokens */
    const tokenizer *tokenizer; /* or NULL, for tokens without text */
    const generation_settings *settings;
    size_t max_new_tokens;
    bool starts_a_text;                          /* as an answer does, and a continuation does not */
    void (*show)(const char *text, size_t size); /* or NULL; gets the first sequence's text as soon as it is final */
    const volatile sig_atomic_t *interrupted;    /* or NULL */
} generator;

typedef struct {
    token_list tokens; /* with the one that ended it */
    reply reply;
    size_t shown; /* bytes of the reply */
    stop_reason reason;
} continuation;

typedef struct {
    continuation *sequences;
    uint32_t count;
    size_t reused_tokens; /* of the prompt, that the session had cached */
    size_t guesses, right_guesses;
    double started, prefill_seconds, decode_seconds;
} generation;

/* Fails on an empty prompt, and with both numbers on one that is too long. */
bool check_prompt_fits(size_t prompt_tokens, uint32_t context, qerror *err);

/* `prompt` is the whole sequence so far. Free the result either way. */
bool generate(const generator *how, const token_list *prompt, generation *result, qerror *err);
void generation_free(generation *result);
