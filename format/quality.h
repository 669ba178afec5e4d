/* What a text showed of a model, alone or beside a reference: as JSON (SPEC.md, "evaluation") and for a person. */
#pragma once

#include "common/json.h"

/* Each error is one standard error of the mean, with the tokens taken as independent. */
typedef struct {
    double tokens, chunks, chunk_tokens; /* the first counts those that were scored */
    double perplexity, perplexity_error;
    bool has_reference;
    double reference_perplexity, mean_kl, mean_kl_error, top1_agreement;
} quality;

cJSON *quality_to_json(const quality *measured);

/* What is missing or no number is NaN. */
quality quality_from_json(const cJSON *object);

/* On stdout. `reference_name` is a word or two. */
void quality_print(const quality *measured, const char *text_name, const char *reference_name);
