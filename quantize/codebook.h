/* The search of the codebook schemes: which entry of SCALES_BF16_SHIFT, a signed scale and a shift, fits a group best.
 *
 * A weight's squared error under every entry is worked out in advance, for a fine raster of weights. Trying some two
 * hundred entries on a group is then one sum of table rows. */
#pragma once

#include "format/encoding.h"
#include "quantize/grid.h"

enum { MAX_HALF_STEPS = 512 };

typedef struct {
    /* Levels are whole numbers, so the nearest one changes only at half steps, here counted from the lowest level. */
    float lowest, last_half_step;
    float levels[MAX_HALF_STEPS];
    uint8_t codes[MAX_HALF_STEPS];

    float least_scale; /* worth trying, for a group whose largest magnitude is 1 */
    uint32_t first_entry, raster;
    uint16_t *errors; /* [raster + 1, entries]; the last row is zeros, for padding */
} codebook;

/* For codes that are CODES_CODEBOOK or CODES_UNIFORM. It is built once, and lives as long as the program. */
const codebook *codebook_of(const matrix_layout *layout);

/* The squared error that it leaves of normally distributed weights of variance 1. The group is 32, 64 or 128. */
double codebook_distortion(uint32_t bits, uint32_t group);

/* Where `levels` and `codes` have the nearest to a number of steps. */
ALWAYS_INLINE int32_t codebook_place(const codebook *book, float steps) {
    float half_steps = 2 * (steps - book->lowest);
    half_steps = half_steps > 0 ? half_steps : 0;
    return (int32_t)(half_steps < book->last_half_step ? half_steps : book->last_half_step);
}

ALWAYS_INLINE grid grid_of_entry(uint16_t entry) {
    return (grid){float_of_bf16(entry), .offset = float_of_bf16(entry) * (float)SHIFT_OF(entry)};
}

uint16_t codebook_search(const codebook *book, const float *values, size_t count);

/* The best of each sign in each of some ranges of scales, for a judge that knows more. */
void codebook_shortlist(const codebook *book, const float *values, size_t count, trial_grids *trials);
