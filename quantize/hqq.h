/* Half-quadratic quantization of one group. Inlined, as all of grid.h is. */
#pragma once

#include "quantize/grid.h"

#include <assert.h>

enum {
    HQQ_PASSES = 20,
    HQQ_FRACTION_BITS = 7, /* it iterates on shorts that count 128ths of a step */
};

/* HQQ (Badri and Shaji, 2023) shrinks residuals under the norm p with the penalty beta. Those below
 * beta^(-1 / (2 - p)) shrink to nothing. */
#define HQQ_NORM 0.7F
#define HQQ_BETA 10.0F
#define HQQ_SMALLEST_OUTLIER 0.17F

/* The part of the residuals that HQQ sets aside as outliers. */
static inline float hqq_outlier_sum(weight_group group, grid fit) {
    float sum = 0;
    for (size_t i = 0; i < group.count; i++) {
        float centred = group.values[i] - fit.offset;
        float residual = centred - nearest_level(centred / fit.scale, fit.middle) * fit.scale, size = fabsf(residual);
        if (size > HQQ_SMALLEST_OUTLIER)
            sum += copysignf(fmaxf(size - powf(size, HQQ_NORM - 1) / HQQ_BETA, 0), residual);
    }
    return sum;
}

/* Keeps the scale, and alternates between rounding and moving the offset by the mean residual. */
ALWAYS_INLINE grid hqq_grid(weight_group group, grid start) {
    const float unit = 1 << HQQ_FRACTION_BITS;
    float inverse = inverse_of(start.scale);
    if (inverse == 0) return start;
    assert(group.count <= MAX_GROUP);
    int16_t places[MAX_GROUP], lowest = (int16_t)-start.middle, highest = (int16_t)(start.middle - 1);
    int32_t place_sum = 0;
    for (size_t i = 0; i < group.count; i++) {
        places[i] = (int16_t)round_to_whole((group.values[i] - start.offset) * inverse * unit);
        place_sum += places[i];
    }
    grid fit = start;
    for (int pass = 0, shift = 0, last = INT32_MAX; pass < HQQ_PASSES && shift != last; pass++) {
        int16_t level_sum = 0, bias = (int16_t)((1 << HQQ_FRACTION_BITS) / 2 - shift);
        for (size_t i = 0; i < group.count; i++) {
            int16_t level = (int16_t)((int16_t)(places[i] + bias) >> HQQ_FRACTION_BITS);
            level = (int16_t)MAX_OF(level, lowest);
            level_sum = (int16_t)(level_sum + MIN_OF(level, highest));
        }
        float residuals = (float)place_sum - (float)level_sum * unit;
        if (fit.scale / 2 > HQQ_SMALLEST_OUTLIER) residuals -= hqq_outlier_sum(group, fit) * inverse * unit;
        float mean = residuals / (float)group.count;
        fit.offset = start.offset + mean / unit * start.scale;
        last = shift;
        shift = (int)round_to_whole(mean + 0.5F); /* the half makes up for ties, which all go upward */
    }
    fit.offset = round_to_bf16(fit.offset);
    return fit;
}
