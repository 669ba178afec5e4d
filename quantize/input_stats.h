/* What AWQ needs to know of the input x of a linear layer: the mean of |x|, and the mean of x xᵀ within runs of 256
 * channels. No group of weights straddles two such runs, so the error of a group follows from these alone. */
#pragma once

#include "quantize/covariance.h"
#include "quantize/grid.h"

enum { COVARIANCE_SIDE = MAX_GROUP, COVARIANCE_FLOATS = COVARIANCE_SIDE * COVARIANCE_SIDE };

/* A zeroed one is empty. */
typedef struct {
    uint32_t channels;
    float *magnitudes;  /* [channels] */
    float *covariances; /* [blocks, 256, 256]; zero past the last channel */
    covariance whole;   /* empty, unless the owner opens it before the first token */
} input_stats;

static inline size_t covariance_blocks(uint32_t channels) {
    return DIV_UP(channels, COVARIANCE_SIDE);
}

static inline size_t covariance_bytes(uint32_t channels) {
    return covariance_blocks(channels) * COVARIANCE_FLOATS * sizeof(float);
}

/* The two channels are in one block. */
static inline float *covariance_at(const input_stats *stats, size_t row, size_t column) {
    return stats->covariances + row * COVARIANCE_SIDE + column % COVARIANCE_SIDE;
}

/* Of no tokens. */
input_stats input_stats_make(uint32_t channels);
void input_stats_free(input_stats *stats);

/* Each of an array from must_alloc(), and then the array. */
void input_stats_free_all(input_stats *stats, size_t count);

/* Adds `count` rows, after the norm if it has a gain. The sums do not depend on the number of threads, and mean
 * nothing before input_stats_finish(). */
void input_stats_add(input_stats *stats, const host_math *math, const decoder_shape *shape, norm_vectors norm,
                     const float *rows, uint32_t count);
void input_stats_finish(input_stats *stats, const host_math *math, size_t tokens);

/* Whether all is finite, and no magnitude or variance is negative. */
bool input_stats_are_valid(const input_stats *stats);

/* A channel that was always zero may not stay so on other text. This makes each a typical one, which also keeps every
 * scale finite, and returns their number. */
uint32_t input_stats_revive(input_stats *stats);
