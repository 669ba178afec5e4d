/* Kernels that work along one token's row: norms, rounding to 8 bits, activation functions. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

#include <float.h>
#include <math.h>

/* A block is refined if its peak exceeds this many times the row's mean magnitude. That is about one block in ten. */
#define OUTLIER_RATIO 10.0F

enum { BLOCK_VECTORS = BLOCK_COLUMNS / LANES };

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

/* Rounds a block of `steps` to `codes`, leaves what remains of them in place, and returns the sum of the codes. */
ALWAYS_INLINE float round_block(vf steps[BLOCK_VECTORS], int8_t *codes) {
    vf sum = {0};
    UNROLLED for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        vi whole = vi_round(steps[v]);
        vi_store_bytes(codes + v * LANES, whole);
        steps[v] = (steps[v] - vf_from_vi(whole)) * (float)REMAINDER_STEPS;
        sum += vf_from_vi(whole);
    }
    return vf_sum(sum);
}

static void round_stretch(const float *values, size_t blocks, float outlier, input_stretch *out,
                          remainder_stretch *remainder) {
    uint32_t refined = 0;
    float total = outlier * 0; /* not finite if any input is not: bytes cannot carry that, but the sums can */
    out->sums[0] = 0;
    for (size_t block = 0; block < blocks; block++) {
        vf steps[BLOCK_VECTORS], peaks = {0};
        UNROLLED for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            steps[v] = vf_load(values + block * BLOCK_COLUMNS + v * LANES);
            peaks = vf_max(peaks, vf_abs(steps[v]));
        }
        float peak = vf_largest(peaks), scale = peak / 127, inverse = scale < FLT_MIN ? 0 : 127 / peak;
        UNROLLED for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            steps[v] *= inverse;
        }
        float sum = round_block(steps, out->codes + block * BLOCK_COLUMNS);
        if (peak > outlier) {
            refined |= 1U << block;
            sum += round_block(steps, remainder->codes + block * BLOCK_COLUMNS) / REMAINDER_STEPS;
        }
        total += sum * scale;
        out->scales[block] = scale;
        out->sums[block + 1] = total;
    }
    out->refined = refined;
}

static void prepare(const decoder_shape *shape, const projection *what, const float *row, uint32_t columns, bool round,
                    const matrix_input *input, uint32_t token) {
    float *values = input->floats + token * input->stride;
    size_t blocks = DIV_UP(columns, BLOCK_COLUMNS);
    if (what->norm_gain)
        normalize(shape, what, row, columns, values);
    else
        memcpy(values, row, columns * sizeof *row);
    memset(values + columns, 0, (blocks * BLOCK_COLUMNS - columns) * sizeof *values);
    if (!round) return;

    vf magnitudes = {0};
    for (size_t i = 0; i < blocks * BLOCK_COLUMNS; i += LANES)
        magnitudes += vf_abs(vf_load(values + i));
    float outlier = OUTLIER_RATIO * vf_sum(magnitudes) / (float)columns;
    for (size_t first = 0, slot = token; first < blocks; first += STRETCH_BLOCKS, slot += input->tokens)
        round_stretch(values + first * BLOCK_COLUMNS, MIN_OF(STRETCH_BLOCKS, blocks - first), outlier,
                      &input->stretches[slot], &input->remainders[slot]);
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
