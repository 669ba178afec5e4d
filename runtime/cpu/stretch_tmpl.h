/* What the kernels of minifloats work on at a time. */
#pragma once

#include "runtime/cpu/floats_tmpl.h"
#include "runtime/cpu/panel_tmpl.h"

enum { STRETCH_BLOCKS = WIDENED_COLUMNS / BLOCK_COLUMNS };

/* Some blocks of one group, in the same panel of each band. */
typedef struct {
    const uint8_t *codes[MAX_BANDS];
    strip_scales scales[MAX_BANDS][STRIPS];
    float *out[MAX_BANDS];
    size_t first, blocks, row_blocks;
} stretch;

ALWAYS_INLINE void add_scaled(vf sum, vf scale, float *out) {
    vf_store(out, vf_fma(sum, scale, vf_load(out)));
}
