/* The choice of one token from one row of logits: what the sampler on the host and a device's own both go by. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The filters of transformers, in its order: repetition penalty, temperature, top-k, top-p, min-p. */
typedef struct {
    double temperature; /* 0 is greedy: the first of the highest logits */
    uint32_t top_k;     /* 0 is off */
    double top_p, min_p, repeat_penalty;
} sampling;

/* Tokens less likely than e^-30 of the best together hold less than a float can resolve. */
#define NEGLIGIBLE_LOG_ODDS (-30.0)

#define PENALIZED(logit, penalty) ((logit) < 0 ? (logit) * (penalty) : (logit) / (penalty))

enum { NO_TOKEN = -1 };

typedef struct {
    const float *logits;
    sampling settings;
    uint32_t choices;                /* only ids below this are chosen */
    double chance;                   /* in [0, 1): where in the distribution the token lies */
    const int32_t *penalized, *gaps; /* the gaps are ids below `choices` that are never chosen */
    size_t penalized_count, gap_count;
} token_draw;
