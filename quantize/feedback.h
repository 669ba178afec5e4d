/* What GPTQ needs of an input: in which order to round its columns, and how each one's error moves the others.
 *
 * With the damped covariance factored as F D Fᵀ, where F is lower triangular with a diagonal of ones, a row's errors e
 * change the output by the sum over the places j of D[j] (e[j] + the sum over i > j of e[i] F[i][j])². So the places
 * are rounded from the last to the first, and each aims to cancel its term. */
#pragma once

#include "quantize/covariance.h"

/* A zeroed one is empty. */
typedef struct {
    const host_math *math;
    size_t columns, stride;
    uint32_t *order; /* the column at each place. The places of any group of columns lie side by side */
    float *shares;   /* F, below its diagonal */
    float *pivots;   /* D */
} feedback;

/* For matrices whose columns are multiplied by `column_factors`, which may be NULL, and then perhaps rotated. Free it
 * either way. */
bool feedback_make(feedback *self, const host_math *math, const covariance *input, const float *column_factors,
                   bool rotated, qerror *err);
void feedback_free(feedback *self);

/* Makes variances what feedback takes them to be, in units of a typical one: their geometric mean, which it returns. */
float damp_variances(float *variances, size_t channels);
