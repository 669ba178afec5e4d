/* The rounding of a token's input that a matrix asks for (SPEC.md, "Rounded inputs"), for every back end. */
#pragma once

#include "format/encoding.h"
#include "format/minifloat.h"

/* Never INPUTS_INT8_PROMPT. */
static inline input_kind input_rounding_for(encoding stored, bool is_decoding) {
    if (stored.inputs != INPUTS_INT8_PROMPT) return stored.inputs;
    return is_decoding ? INPUTS_FLOAT : INPUTS_INT8;
}

ON_ANY_DEVICE bool is_outlier(input_kind kind, float x) {
    return (kind == INPUTS_INT8_OUTLIERS) & (fabsf(x) >= OUTLIER_THRESHOLD);
}

/* What an element counts as in the token's range. A NaN makes the step infinite, and so reaches the results. */
ON_ANY_DEVICE float counted_in_range(input_kind kind, float x) {
    return is_outlier(kind, x) ? 0 : isnan(x) ? INFINITY : x;
}

typedef struct {
    input_kind kind;
    float step, most_steps;
} input_grid;

/* The range runs from -below to above, and holds 0. */
ON_ANY_DEVICE input_grid input_grid_for(input_kind kind, float below, float above) {
    input_grid grid = {kind, fmaxf(fmaxf(below, above) / INT8_MAX, 1e-5F), INT8_MAX};
    if (kind == INPUTS_FLOAT8) grid.step = fmaxf(fmaxf(below, above) / MINIFLOAT_LARGEST(8), 0x1p-23F);
    if (kind != INPUTS_INT8_ASYMMETRIC) return grid;
    grid.step = fmaxf((below + above) / UINT8_MAX, 0x1p-23F);
    grid.most_steps = UINT8_MAX - rintf(below / grid.step);
    return grid;
}

/* Under INPUTS_INT8 and INPUTS_FLOAT8, the low byte of `code` is then the element in that type, in units of the step.
 */
ON_ANY_DEVICE float round_input(input_grid grid, float x, int32_t *code) {
    if (grid.kind == INPUTS_FLOAT8) return minifloat_nearest(8, x / grid.step, code) * grid.step;
    float shifted = x / grid.step + ROUNDING_SHIFTER, steps = shifted - ROUNDING_SHIFTER;
    *code = (int32_t)bits_of_float(shifted);
    return is_outlier(grid.kind, x) ? x : (steps > grid.most_steps ? grid.most_steps : steps) * grid.step;
}
