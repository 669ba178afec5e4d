/* Kernels that work along one token's row: norms, activation functions, softmax. */
#pragma once

#include "format/rotation.h"
#include "runtime/cpu/common_tmpl.h"
#include "runtime/input_rounding.h"

#include <math.h>

/* A norm is (x - mean) * factor * gain + bias. */
typedef struct {
    float mean, factor;
} row_moments;

static row_moments measure_row(const decoder_shape *shape, const float *row, uint32_t columns) {
    float mean = 0, squares = 0;
    if (shape->norm == NORM_LAYER) {
#pragma omp simd reduction(+ : mean)
        for (size_t i = 0; i < columns; i++)
            mean += row[i];
        mean /= (float)columns;
    }
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < columns; i++)
        squares += (row[i] - mean) * (row[i] - mean);
    return (row_moments){mean, 1 / sqrtf(squares / (float)columns + shape->norm_epsilon)};
}

static void normalize(const decoder_shape *shape, norm_vectors norm, const float *restrict row, uint32_t columns,
                      float *restrict out) {
    row_moments moments = measure_row(shape, row, columns);
    const float *gain = norm.gain, *bias = norm.bias;
#pragma omp simd
    for (size_t i = 0; i < columns; i++)
        out[i] = (row[i] - moments.mean) * moments.factor * gain[i];
    if (!bias) return;
#pragma omp simd
    for (size_t i = 0; i < columns; i++)
        out[i] += bias[i];
}

/* out[i] is the normed row's element order[i]. */
static void gather_normed(const decoder_shape *shape, norm_vectors norm, const uint32_t *order, const float *row,
                          uint32_t columns, float *out) {
    row_moments moments = norm.gain ? measure_row(shape, row, columns) : (row_moments){0, 1};
    for (size_t i = 0; i < columns; i++) {
        size_t from = MIN_OF(order[i], columns - 1);
        out[i] = norm.gain ? (row[from] - moments.mean) * moments.factor * norm.gain[from] : row[from];
        if (norm.bias) out[i] += norm.bias[from];
    }
}

ALWAYS_INLINE void round_all(input_grid grid, float *values, size_t count) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        int32_t code;
        values[i] = round_input(grid, values[i], &code);
    }
}

static void round_row(input_kind kind, float *values, size_t count) {
    float below = 0, above = 0;
#pragma omp simd reduction(max : below, above)
    for (size_t i = 0; i < count; i++) {
        float x = counted_in_range(kind, values[i]);
        below = MAX_OF(below, -x);
        above = MAX_OF(above, x);
    }
    input_grid grid = input_grid_for(kind, below, above);
    WITH_FLAG(is_float8, kind == INPUTS_FLOAT8, round_all(grid, values, count)) /* so that each loop has no branch */
}

/* One block of rotate_row(), held in registers, with all the gains applied at once. */
ALWAYS_INLINE void rotate_block(float *values, size_t size) {
    vf parts[ROTATION_COLUMNS / LANES];
    UNROLLED for (size_t i = 0; i < size / LANES; i++) {
        parts[i] = vf_load(values + i * LANES) * vf_load(rotation_signs + i * LANES);
        UNROLLED for (int distance = LANES / 2; distance; distance /= 2) {
            float signs[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++) {
                signs[lane] = lane & distance ? -1 : 1;
            }
            parts[i] = vf_fma(parts[i], vf_load(signs), vf_swap(parts[i], distance));
        }
    }
    UNROLLED for (size_t distance = size / LANES / 2; distance; distance /= 2) {
        UNROLLED for (size_t pair = 0; pair < size / LANES / 2; pair++) {
            size_t i = pair / distance * 2 * distance + pair % distance;
            vf a = parts[i], b = parts[i + distance];
            parts[i] = a + b;
            parts[i + distance] = a - b;
        }
    }
    UNROLLED for (size_t i = 0; i < size / LANES; i++) {
        vf_store(values + i * LANES, parts[i] * (1 / sqrtf((float)size)));
    }
}

static void rotate_input(float *values, size_t columns) {
    for (; columns >= ROTATION_COLUMNS; columns -= ROTATION_COLUMNS, values += ROTATION_COLUMNS)
        rotate_block(values, ROTATION_COLUMNS);
    if (columns == ROTATION_COLUMNS / 2)
        rotate_block(values, ROTATION_COLUMNS / 2);
    else if (columns)
        rotate_row(values, columns);
}

ALWAYS_INLINE vf activated(activation function, vf x) {
    switch (function) {
    case ACTIVATION_SILU: return x / (1 + vf_exp(-x));
    case ACTIVATION_GELU_TANH: /* (1 + tanh u) / 2 is the logistic function of 2u */
        return x / (1 + vf_exp(-1.5957691216F * (x + 0.044715F * x * x * x)));
    case ACTIVATION_GELU:
        for (int lane = 0; lane < LANES; lane++)
            x[lane] *= 0.5F * erfcf(-x[lane] * (float)M_SQRT1_2);
        return x;
    default: return vf_select(x < 0, (vf){0}, x);
    }
}

static void activate(activation function, float *values, const float *factors, size_t count) {
    for (size_t i = 0; i < count; i += LANES) {
        vf result = activated(function, vf_load(values + i));
        vf_store(values + i, factors ? result * vf_load(factors + i) : result);
    }
}

static void cap(float limit, float *values, size_t count) {
    for (size_t i = 0; i < count; i += LANES)
        vf_store(values + i, limit - 2 * limit / (1 + vf_exp(vf_load(values + i) * (2 / limit))));
}

/* The lanes past the last logit lie so far below the peak that they weigh nothing. */
ALWAYS_INLINE vf load_below_peak(peaked_logits row, size_t first, size_t count) {
    if (first + LANES <= count) return vf_load(row.logits + first) - row.peak;
    vf rest = vf_all(-1000);
    for (size_t i = first; i < count; i++)
        rest[i - first] = row.logits[i] - row.peak;
    return rest;
}

/* Floats sum only short stretches: beside the peak's weight of 1, they would lose the many small ones. */
static softmax_sums sum_softmax(peaked_logits row, peaked_logits other, size_t count) {
    enum { STRETCH = 256 };
    softmax_sums sums = {0};
    for (size_t first = 0; first < count; first += STRETCH) {
        vf weights = {0}, gaps = {0};
        for (size_t i = first; i < MIN_OF(first + STRETCH, count); i += LANES) {
            vf below = load_below_peak(row, i, count), weight = vf_exp_of_low(below);
            weights += weight;
            gaps += weight * (below - load_below_peak(other, i, count));
        }
        sums.weight += vf_sum(weights);
        sums.gap += vf_sum(gaps);
    }
    return sums;
}
