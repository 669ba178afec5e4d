/* The CPU's vector kernels that serve outside a forward pass too, on any host memory and from any thread. */
#pragma once

#include "runtime/backend.h"

typedef struct {
    const float *logits;
    float peak; /* the highest of them */
} peaked_logits;

typedef struct {
    double weight; /* the sum of e^(logit - peak) */
    double gap;    /* the sum of those weights, each times (logit - peak) - (the other's logit - its peak) */
} softmax_sums;

typedef struct {
    const char *name; /* of the instruction set */

    /* out[r][i] += the sum over k < depth of rows[r * stride + k] * panel[k][i], for r < count and i < PANEL_ROWS. */
    void (*add_panel_products)(const float *panel, size_t depth, const float *rows, size_t stride, size_t count,
                               float *out);
    void (*normalize)(const decoder_shape *shape, norm_vectors norm, const float *row, uint32_t columns, float *out);
    /* values = activation(values), times `factors` unless that is NULL. `count` is a multiple of 16. */
    void (*activate)(activation function, float *values, const float *factors, size_t count);
    softmax_sums (*sum_softmax)(peaked_logits row, peaked_logits other, size_t count);
} host_math;

/* Those of the instruction set that the CPU back end would choose. */
const host_math *host_math_choose(qerror *err);
