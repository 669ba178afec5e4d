/* Uniform grids over a group of weights. Everything is inlined, so that it takes its caller's instruction set. */
#pragma once

#include "common/half.h"
#include "common/memory.h"
#include "common/vectorize.h"
#include "format/encoding.h"

#include <float.h>
#include <math.h>

enum { MAX_GROUP = 256 };

typedef struct {
    const float *values;
    size_t count;
    float low, high;
} weight_group;

/* Level n, from -middle to middle - 1, stands for n * scale + offset. */
typedef struct {
    float scale, offset, middle;
} grid;

/* What all grids of a matrix have in common. */
typedef struct {
    float middle;
    bool has_zero; /* one of the levels stands for 0 exactly, so the offset is a whole number of steps */
} grid_form;

ALWAYS_INLINE grid_form grid_form_of(encoding stored) {
    return (grid_form){(float)(1 << (stored.bits - 1)), stored.scales == SCALES_F24_ZERO};
}

/* Compilers reduce integers far better than floats. As signed integers, the bits of positive floats are in order, and
 * those of negative ones lie below them in reverse. */
ALWAYS_INLINE weight_group measure_group(const float *values, size_t count) {
    int32_t least = INT32_MAX, most = INT32_MIN;
    uint32_t most_negative = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(values[i]);
        least = MIN_OF((int32_t)bits, least);
        most = MAX_OF((int32_t)bits, most);
        most_negative = MAX_OF(bits, most_negative);
    }
    return (weight_group){values, count, float_of_bits(least < 0 ? most_negative : (uint32_t)least),
                          float_of_bits((uint32_t)(most < 0 ? least : most))};
}

/* A scale so small that its inverse would overflow turns every weight into level 0. */
ALWAYS_INLINE float inverse_of(float scale) {
    return fabsf(scale) < FLT_MIN ? 0 : 1 / scale;
}

ALWAYS_INLINE float round_to_bf16(float value) {
    return float_of_bf16(bf16_of_float(value));
}

ALWAYS_INLINE float round_to_whole(float value) {
    return value + ROUNDING_SHIFTER - ROUNDING_SHIFTER;
}

ALWAYS_INLINE float nearest_level(float steps, float middle) {
    return round_to_whole(MIN_OF(MAX_OF(steps, -middle), middle - 1));
}

/* The smallest scale at which the grid reaches both ends of the group. */
ALWAYS_INLINE grid grid_around(weight_group group, float offset, float middle) {
    float up = (group.high - offset) / MAX_OF(middle - 1, 1), down = (offset - group.low) / middle;
    return (grid){round_to_bf16(MAX_OF(up, down)), offset, middle};
}

/* Under 8 bits, torchao lets the largest magnitude lie half a step past the last level. */
ALWAYS_INLINE grid symmetric_grid(weight_group group, float middle) {
    if (middle == 128) return grid_around(group, 0, middle);
    return (grid){round_to_bf16(MAX_OF(group.high, -group.low) / (middle - 0.5F)), 0, middle};
}

ALWAYS_INLINE float zero_for(float low, float scale, float steps) {
    return MIN_OF(round_to_whole(-low * inverse_of(scale)), steps);
}

/* The scale is rounded up if the nearest would leave an end more than half a step out. GPTQ's checkpoints cannot say
 * that code 0 is zero, so from two bits on a level stays below it. */
ALWAYS_INLINE grid zero_point_grid(weight_group group, float middle) {
    float steps = 2 * middle - 1, low = MIN_OF(group.low, 0), high = MAX_OF(group.high, 0);
    float scale = round_to_bf16((high - low) / steps), zero = zero_for(low, scale, steps);
    bool is_short = (high > (steps - zero + 0.5F) * scale) | (-low > (zero + 0.5F) * scale);
    scale = float_of_bf16((uint16_t)(bf16_of_float(scale) + is_short));
    zero = zero_for(low, scale, steps);
    bool is_lowest = (zero == 0) & (middle > 1);
    scale = is_lowest ? round_to_bf16(high / MAX_OF(steps - 1, 1)) : scale;
    return (grid){scale, scale < FLT_MIN ? 0 : (middle - (is_lowest ? 1 : zero)) * scale, middle};
}

ALWAYS_INLINE grid min_max_grid(weight_group group, grid_form form) {
    if (form.has_zero) return zero_point_grid(group, form.middle);
    float step = (group.high - group.low) / (2 * form.middle - 1);
    return grid_around(group, round_to_bf16(group.low + form.middle * step), form.middle);
}

/* optimum-quanto stores the value of code 0, where we store that of the middle one. Both are exact in bf16 if they are
 * whole multiples of the last place of the largest number involved. */
ALWAYS_INLINE grid quanto_grid(weight_group group, float middle) {
    float half = middle * (group.high - group.low) / (2 * middle - 1);
    float largest = MAX_OF(MAX_OF(fabsf(group.low), fabsf(group.low + half)), half) * (1 + 0x1p-6F);
    float last_place = float_of_bits(bits_of_float(largest) & EXPONENT_BITS) * 0x1p-7F;
    float shifter = MAX_OF(last_place, middle * FLT_MIN) * ROUNDING_SHIFTER;
    float low = group.low + shifter - shifter;
    half = half + shifter - shifter;
    return (grid){half / middle, low + half, middle};
}

/* As a panel stores it. A kind of scale that has 16 bits takes the first of the scale and the offset. */
ALWAYS_INLINE uint32_t entry_of_grid(grid fit, encoding stored) {
    if (stored.scales != SCALES_F24_ZERO) return bf16_of_float(fit.scale) | (uint32_t)bf16_of_float(fit.offset) << 16;
    float shift = fit.scale > 0 ? fit.offset / fit.scale : 0;
    return zero_point_entry(fit.scale, (uint32_t)(grid_form_of(stored).middle - shift), stored.bits);
}

/* Grids that are judged at once, one to a lane. */
enum { TRIALS_A_SIDE = 4, TRIALS = TRIALS_A_SIDE * TRIALS_A_SIDE };

typedef struct {
    float scales[TRIALS], offsets[TRIALS];
} trial_grids;

/* A square of ranges: what is cut from the low end and from the high end, as shares of the whole range. */
typedef struct {
    float low, high, spacing; /* of its first corner */
} cut_square;

#define MAX_CUT 0.4F /* at either end */

ALWAYS_INLINE cut_square cut_of(cut_square square, int trial) {
    int across = trial % TRIALS_A_SIDE, down = trial / TRIALS_A_SIDE;
    return (cut_square){square.low + (float)across * square.spacing, square.high + (float)down * square.spacing,
                        square.spacing};
}

ALWAYS_INLINE trial_grids cut_grids(weight_group weights, grid_form form, cut_square square) {
    trial_grids trials;
    float range = weights.high - weights.low;
    for (int i = 0; i < TRIALS; i++) {
        cut_square cut = cut_of(square, i);
        weight_group clipped = weights;
        clipped.low += MIN_OF(cut.low, MAX_CUT) * range;
        clipped.high -= MIN_OF(cut.high, MAX_CUT) * range;
        grid fit = min_max_grid(clipped, form);
        trials.scales[i] = fit.scale;
        trials.offsets[i] = fit.offset;
    }
    return trials;
}
