/* The back end's operations in reverse: from the gradient of what one wrote to the gradient of what it read. Each adds
 * to `in_gradient`. All memory is the host's. */
#pragma once

#include "quantize/inventory.h"
#include "quantize/product.h"

/* Sees each use of a matrix: its input after the norm, and for each token the sum over the rows of their mean squared
 * weight times their squared gradient. That is how much the token minds noise in proportion to the weights. */
typedef struct {
    void (*see)(void *context, const qtensor *matrix, const float *inputs, const float *concerns, uint32_t count);
    void *context;
} matrix_watcher;

typedef struct {
    const host_math *math;
    const inventory *stock; /* whose source has the weights */
    backend *device;        /* on the CPU, with the same weights */
    matrix_watcher watcher;
} gradient_job;

/* Of one row. */
void norm_gradient(const decoder_shape *shape, norm_vectors norm, const float *in, size_t columns,
                   const float *out_gradient, float *in_gradient);

bool projection_gradient(const gradient_job *job, const projection *what, const float *in, uint32_t count,
                         const float *out_gradient, float *in_gradient, qerror *err);

/* Of one sequence from its start. */
void attention_gradient(const gradient_job *job, const attention_form *form, const float *qkv, uint32_t count,
                        const float *out_gradient, float *in_gradient);

static inline size_t projection_width(const projection *what) {
    size_t width = 0;
    for (uint32_t i = 0; i < (what->output == OUTPUT_GATE ? 1 : what->count); i++)
        width += what->parts[i].weight->layout.rows;
    return width;
}
