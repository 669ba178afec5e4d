/* Chooses the next token from logits. */
#pragma once

#include "common/json.h"
#include "common/random.h"
#include "runtime/draw.h"
#include "runtime/tokenizer/tokenizer.h"

#define PLAIN_SAMPLING ((sampling){.temperature = 1, .top_p = 1, .repeat_penalty = 1})
#define MAX_TEMPERATURE 1000.0
#define MIN_REPEAT_PENALTY 0.001
#define MAX_REPEAT_PENALTY 1000.0

/* Under the names that generation_config.json uses. What `object` lacks is left alone. */
bool sampling_from_json(const cJSON *object, sampling *settings, qerror *err);
void sampling_to_json(const sampling *settings, cJSON *object);

typedef struct {
    sampling settings;
    random_state random;
    uint32_t choices;       /* only ids below this are chosen */
    const token_list *gaps; /* or NULL: ids below that which are never chosen either */
    struct candidate *candidates;
    float *adjusted;
} sampler;

sampler sampler_make(const sampling *settings, uint32_t choices, uint64_t seed);
void sampler_free(sampler *self);

/* The first of the highest logits. */
int32_t best_token(const float *logits, size_t count);

/* Takes the next random number. `history` is what the repetition penalty looks at. */
token_draw sampler_next_draw(sampler *self, const float *logits, const int32_t *history, size_t history_count);

/* Makes that draw on the host. The logits are finite. */
int32_t sampler_pick(sampler *self, const float *logits, const int32_t *history, size_t history_count);
