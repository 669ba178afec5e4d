/* The whole of x xᵀ, summed over the tokens of one input. Only its proportions matter. */
#pragma once

#include "quantize/product.h"

/* A zeroed one is empty. */
typedef struct {
    size_t channels, stride;
    float *values;
    float *waiting; /* tokens are added many at a time, since each addition passes over all the values */
    size_t waiting_count;
} covariance;

uint64_t covariance_memory_bytes(size_t channels);

/* Of no tokens. Free it either way. */
bool covariance_open(covariance *self, size_t channels, qerror *err);
void covariance_free(covariance *self);

/* The values mean nothing before covariance_finish(). */
void covariance_add(covariance *self, const host_math *math, const float *rows, size_t count);
void covariance_finish(covariance *self, const host_math *math);

static inline float *covariance_row(const covariance *self, size_t row) {
    return self->values + row * self->stride;
}
