/* Kernels that work along one token's row: norms, rounding to 16 bits, activation functions, softmax. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

#include <float.h>
#include <math.h>

/* The most that the magnitudes of a run's codes may add up to, so that no sum of products overflows. */
enum { MAX_CODE_TOTAL = INT32_MAX / MAX_LEVEL - RUN_BLOCKS * BLOCK_COLUMNS };

static void normalize(const decoder_shape *shape, const projection *what, const float *restrict row, uint32_t columns,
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
    const float *gain = what->norm_gain, *bias = what->norm_bias;
#pragma omp simd
    for (size_t i = 0; i < columns; i++)
        out[i] = (row[i] - mean) * factor * gain[i];
    if (!bias) return;
#pragma omp simd
    for (size_t i = 0; i < columns; i++)
        out[i] += bias[i];
}

/* A value that is not finite makes the scale so too, which carries it into the result. */
static void round_run(const float *values, size_t blocks, int16_t *codes, float *scale, float *sums) {
    vf peaks = {0}, magnitudes = {0};
    for (size_t i = 0; i < blocks * BLOCK_COLUMNS; i += LANES) {
        peaks = vf_max(peaks, vf_abs(vf_load(values + i)));
        magnitudes += vf_abs(vf_load(values + i));
    }
    *scale = MAX_OF(vf_largest(peaks) / INT16_MAX, vf_sum(magnitudes) / (float)MAX_CODE_TOTAL);
    float inverse = *scale < FLT_MIN ? 0 : 1 / *scale;
    vi total = {0};
    for (size_t block = 0; block < blocks; block++) {
        UNROLLED for (size_t i = 0; i < BLOCK_COLUMNS; i += 2 * LANES) {
            const float *from = values + block * BLOCK_COLUMNS + i;
            vi first = vi_round(vf_load(from) * inverse), second = vi_round(vf_load(from + LANES) * inverse);
            store_quads(codes + block * BLOCK_COLUMNS + i, first, second);
            total = (vi)((vu)total + (vu)first + (vu)second);
        }
        sums[block] = vf_sum(vf_from_vi(total)) * *scale;
    }
}

static void prepare(const decoder_shape *shape, const projection *what, const float *row, uint32_t columns, bool round,
                    const matrix_input *input, uint32_t token) {
    float *values = input->floats + token * input->stride;
    size_t blocks = DIV_UP(columns, BLOCK_COLUMNS);
    if (what->norm_gain)
        normalize(shape, what, row, columns, values);
    else
        memcpy(values, row, columns * sizeof *row);
    if (input->column_scales) {
#pragma omp simd
        for (size_t i = 0; i < columns; i++)
            values[i] *= input->column_scales[i];
    }
    memset(values + columns, 0, (blocks * BLOCK_COLUMNS - columns) * sizeof *values);
    for (size_t first = 0; round && first < blocks; first += RUN_BLOCKS) {
        input_stretch *out = &input->stretches[first / STRETCH_BLOCKS * input->tokens + token];
        size_t b = first % STRETCH_BLOCKS;
        round_run(values + first * BLOCK_COLUMNS, MIN_OF(RUN_BLOCKS, blocks - first), out->codes + b * BLOCK_COLUMNS,
                  &out->scales[b / RUN_BLOCKS], out->sums + b);
    }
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
            vf below = load_below_peak(row, i, count), weight = vf_exp(below);
            weights += weight;
            gaps += weight * (below - load_below_peak(other, i, count));
        }
        sums.weight += vf_sum(weights);
        sums.gap += vf_sum(gaps);
    }
    return sums;
}
