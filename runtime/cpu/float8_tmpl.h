/* Eight-bit floats times float inputs. Moving a code's bits into place makes a float of a tiny multiple of its level,
 * which is faster than any conversion. Products are summed over a stretch of columns, and then scaled.
 *
 * One token reads the stored codes directly, and more share one widening of them. Both add in the same order. */
#pragma once

#include "runtime/cpu/stretch_tmpl.h"

#define FLOAT8_UNIT 0x1p120F /* a level over the float that its bits make */
#define INPUT_LIFT 0x1p80F   /* keeps products with such floats from vanishing */

/* The four columns of a line, over FLOAT8_UNIT. */
ALWAYS_INLINE void widen_float8(const uint8_t *strip, vf out[QUAD_COLUMNS]) {
    shorts codes = (shorts)vu_load(strip);
    UNROLLED for (size_t odd = 0; odd < 2; odd++) {
        signed_shorts lowered = (signed_shorts)(odd ? codes : codes << 8) >> 4;
        vu pairs = (vu)in_register((vi)((vu)lowered & 0x87f087f0));
        out[odd] = (vf)(pairs << 16);
        out[2 + odd] = (vf)(pairs & 0xffff0000);
    }
}

ALWAYS_INLINE void stream_float8(uint32_t bands, const stretch *at, const matrix_input *input) {
    alignas(LINE_BYTES) float inputs[WIDENED_COLUMNS];
    for (size_t i = 0; i / BLOCK_COLUMNS < at->blocks; i += LANES)
        vf_store(inputs + i, vf_load(input->floats + at->first * BLOCK_COLUMNS + i) * INPUT_LIFT);
    vf sums[MAX_BANDS * STRIPS] = {0};
    for (size_t b = 0; b < at->blocks; b++) {
        UNROLLED for (size_t in_block = 0; in_block < BLOCK_QUADS; in_block++) {
            size_t quad = b * BLOCK_QUADS + in_block;
            UNROLLED for (size_t s = 0; s < bands * STRIPS; s++) {
                const uint8_t *line = at->codes[s / STRIPS] + quad * LINE_BYTES;
                if (s % STRIPS == 0) prefetch_range(line + PREFETCH_BYTES, LINE_BYTES);
                vf weights[QUAD_COLUMNS];
                widen_float8(line + s % STRIPS * VECTOR_BYTES, weights);
                UNROLLED for (size_t i = 0; i < QUAD_COLUMNS; i++) {
                    sums[s] = (vf)in_register((vi)vf_fma(weights[i], vf_all(inputs[quad * QUAD_COLUMNS + i]), sums[s]));
                }
            }
        }
    }
    UNROLLED for (size_t s = 0; s < bands * STRIPS; s++) {
        add_scaled(sums[s] * (FLOAT8_UNIT / INPUT_LIFT), at->scales[s / STRIPS][s % STRIPS].scale,
                   at->out[s / STRIPS] + s % STRIPS * LANES);
    }
}

static void add_scaled_products(const float *levels, const stretch *at, size_t band, const matrix_input *input) {
    enum { TOKENS = 8 * FLOAT_TILE };
    const float *inputs = input->floats + at->first * BLOCK_COLUMNS;
    for (size_t first = 0; first < input->tokens; first += TOKENS) {
        size_t count = MIN_OF(TOKENS, input->tokens - first);
        alignas(LINE_BYTES) float sums[TOKENS][PANEL_ROWS];
        memset(sums, 0, count * sizeof *sums);
        add_panel_products(levels, at->blocks * BLOCK_COLUMNS, inputs + first * input->stride, input->stride, count,
                           sums[0]);
        for (size_t t = 0; t < count; t++) {
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                add_scaled(vf_load(sums[t] + s * LANES), at->scales[band][s].scale,
                           at->out[band] + (first + t) * BAND_ROWS + s * LANES);
            }
        }
    }
}

static void share_float8(const stretch *at, size_t band, const matrix_input *input) {
    alignas(LINE_BYTES) float levels[WIDENED_COLUMNS * PANEL_ROWS];
    for (size_t quad = 0; quad < at->blocks * BLOCK_QUADS; quad++) {
        const uint8_t *line = at->codes[band] + quad * LINE_BYTES;
        prefetch_range(line + PREFETCH_BYTES, LINE_BYTES);
        UNROLLED for (size_t s = 0; s < STRIPS; s++) {
            vf weights[QUAD_COLUMNS];
            widen_float8(line + s * VECTOR_BYTES, weights);
            UNROLLED for (size_t i = 0; i < QUAD_COLUMNS; i++) {
                vf_store(levels + (quad * QUAD_COLUMNS + i) * PANEL_ROWS + s * LANES, weights[i] * FLOAT8_UNIT);
            }
        }
    }
    add_scaled_products(levels, at, band, input);
}
