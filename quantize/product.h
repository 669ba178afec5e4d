/* Products of float matrices in host memory, on the CPU back end's kernel. OpenMP's threads share the work, and the
 * result does not depend on their number. */
#pragma once

#include "common/memory.h"
#include "runtime/host_math.h"

/* Row-major, with `stride` floats from one stored row to the next. */
typedef struct {
    const float *values;
    size_t stride;
    bool transposed; /* the stored rows are its columns */
} operand;

/* out[rows, columns] += left[rows, depth] * right[depth, columns] */
typedef struct {
    size_t rows, depth, columns;
    operand left, right;
    float *out;
    size_t out_stride;
    bool subtracts;
    bool lower_only; /* what lies above the diagonal may or may not be computed */
} product;

void add_product(const host_math *math, product job);

/* to[column][row] = from[row][column] */
void transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride);

/* Rows that lie a power of two apart would compete for places in the cache. */
static inline size_t padded_stride(size_t columns) {
    return (DIV_UP(columns, PANEL_ROWS) | 1) * PANEL_ROWS;
}
