/* Kernels that work along one token's row: norms, activation functions, softmax. */
#pragma once

#include "format/rotation.h"
#include "runtime/cpu/common_tmpl.h"

#include <math.h>

static void normalize(const decoder_shape *shape, norm_vectors norm, const float *restrict row, uint32_t columns,
                      float *restrict out) {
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
    float factor = 1 / sqrtf(squares / (float)columns + shape->norm_epsilon);
    const float *gain = norm.gain, *bias = norm.bias;
#pragma omp simd
    for (size_t i = 0; i < columns; i++)
        out[i] = (row[i] - mean) * factor * gain[i];
    if (!bias) return;
#pragma omp simd
    for (size_t i = 0; i < columns; i++)
        out[i] += bias[i];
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
