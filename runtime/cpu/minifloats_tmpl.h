/* Minifloat weights times float inputs. Moving a code's bits into place makes a float of a tiny multiple of its level,
 * which is faster than any conversion. Products are summed over a stretch of columns, and then scaled.
 *
 * One token reads the stored codes directly, and more share one widening of them. Both add in the same order. */
#pragma once

#include "runtime/cpu/floats_tmpl.h"
#include "runtime/cpu/panel_tmpl.h"

enum { STRETCH_BLOCKS = WIDENED_COLUMNS / BLOCK_COLUMNS };

#define LEVEL_UNIT(bits) ((bits) == 8 ? 0x1p120F : 0x1p122F) /* a level over the float that its bits make */
#define INPUT_LIFT 0x1p80F                                   /* keeps products with such floats from vanishing */

typedef int16_t signed_shorts __attribute__((vector_size(VECTOR_BYTES)));

/* Some blocks of one group, in the same panel of each band. */
typedef struct {
    const uint8_t *codes[MAX_BANDS];
    strip_scales scales[MAX_BANDS][STRIPS];
    float *out[MAX_BANDS];
    const float *inputs;
    size_t blocks;
} stretch;

/* Each byte is a sign, a gap, four bits of exponent and the mantissa. Subnormal floats are slow on some processors, and
 * six bits have many, so their exponents are raised by two and the lowest levels made normal. */
ALWAYS_INLINE vu load_normal_codes(const uint8_t *strip, uint32_t quad) {
    static const uint8_t lower[TABLE_ENTRIES] = {0, 4, 8, 10, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23};
    vu rest = load_plane(6, 4, strip, quad, 0) & PLANE_MASK(4), tops = load_plane(6, 2, strip, quad, 6);
    return pick_bytes(tops << 1, rest + 24 * 0x01010101U, look_up(repeat_entries(lower), rest)) | (tops & 0x80808080);
}

/* The four columns of a quad, over LEVEL_UNIT. */
ALWAYS_INLINE void widen_quad(uint32_t bits, const uint8_t *strip, uint32_t quad, vf out[QUAD_COLUMNS]) {
    shorts codes = (shorts)(bits == 8 ? vu_load(strip + quad * LINE_BYTES) : load_normal_codes(strip, quad));
    UNROLLED for (size_t odd = 0; odd < 2; odd++) {
        signed_shorts lowered = (signed_shorts)(odd ? codes : codes << 8) >> (bits == 8 ? 4 : 3);
        vu pairs = (vu)in_register((vi)((vu)lowered & (bits == 8 ? 0x87f087f0 : 0x87e087e0)));
        out[odd] = (vf)(pairs << 16);
        out[2 + odd] = (vf)(pairs & 0xffff0000);
    }
}

ALWAYS_INLINE void add_scaled(vf sum, vf scale, float *out) {
    vf_store(out, vf_fma(sum, scale, vf_load(out)));
}

ALWAYS_INLINE void stream_stretch(uint32_t bits, uint32_t count, const stretch *at) {
    alignas(LINE_BYTES) float inputs[WIDENED_COLUMNS];
    for (size_t i = 0; i / BLOCK_COLUMNS < at->blocks; i += LANES)
        vf_store(inputs + i, vf_load(at->inputs + i) * INPUT_LIFT);
    vf sums[MAX_BANDS * STRIPS] = {0};
    for (size_t b = 0; b < at->blocks; b++) {
        UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
            const float *own = inputs + b * BLOCK_COLUMNS + quad * QUAD_COLUMNS;
            UNROLLED for (size_t s = 0; s < count * STRIPS; s++) {
                const uint8_t *block = at->codes[s / STRIPS] + b * bits * LINE_BYTES;
                if (s % STRIPS == 0 && quad < bits)
                    prefetch_range(block + PREFETCH_BYTES + quad * LINE_BYTES, LINE_BYTES);
                vf weights[QUAD_COLUMNS];
                widen_quad(bits, block + s % STRIPS * VECTOR_BYTES, quad, weights);
                UNROLLED for (size_t i = 0; i < QUAD_COLUMNS; i++) {
                    sums[s] = (vf)in_register((vi)vf_fma(weights[i], vf_all(own[i]), sums[s]));
                }
            }
        }
    }
    UNROLLED for (size_t s = 0; s < count * STRIPS; s++) {
        add_scaled(sums[s] * (LEVEL_UNIT(bits) / INPUT_LIFT), at->scales[s / STRIPS][s % STRIPS].scale,
                   at->out[s / STRIPS] + s % STRIPS * LANES);
    }
}

static void add_scaled_products(const float *levels, const stretch *at, size_t band, const matrix_input *input) {
    enum { TOKENS = 8 * FLOAT_TILE };
    for (size_t first = 0; first < input->tokens; first += TOKENS) {
        size_t count = MIN_OF(TOKENS, input->tokens - first);
        alignas(LINE_BYTES) float sums[TOKENS][PANEL_ROWS];
        memset(sums, 0, count * sizeof *sums);
        add_panel_products(levels, at->blocks * BLOCK_COLUMNS, at->inputs + first * input->stride, input->stride, count,
                           sums[0]);
        for (size_t t = 0; t < count; t++) {
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                add_scaled(vf_load(sums[t] + s * LANES), at->scales[band][s].scale,
                           at->out[band] + (first + t) * BAND_ROWS + s * LANES);
            }
        }
    }
}

ALWAYS_INLINE void widen_stretch(uint32_t bits, const stretch *at, size_t band, const matrix_input *input) {
    alignas(LINE_BYTES) float levels[WIDENED_COLUMNS * PANEL_ROWS];
    for (size_t b = 0; b < at->blocks; b++) {
        const uint8_t *block = at->codes[band] + b * bits * LINE_BYTES;
        prefetch_range(block + PREFETCH_BYTES, bits * LINE_BYTES);
        UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
            for (size_t s = 0; s < STRIPS; s++) {
                vf weights[QUAD_COLUMNS];
                widen_quad(bits, block + s * VECTOR_BYTES, quad, weights);
                UNROLLED for (size_t i = 0; i < QUAD_COLUMNS; i++) {
                    size_t column = b * BLOCK_COLUMNS + quad * QUAD_COLUMNS + i;
                    vf_store(levels + column * PANEL_ROWS + s * LANES, weights[i] * LEVEL_UNIT(bits));
                }
            }
        }
    }
    add_scaled_products(levels, at, band, input);
}

/* Panel `p` of each band. */
ALWAYS_INLINE void add_minifloats(uint32_t bits, const cpu_band *bands, size_t count, uint32_t p,
                                  const matrix_input *input) {
    const matrix_layout *layout = bands->matrix->layout;
    stretch at;
    for (size_t first = 0; first < layout->blocks; first += at.blocks) {
        size_t group = first / layout->group_blocks;
        at.blocks = MIN_OF(MIN_OF((group + 1) * layout->group_blocks, layout->blocks) - first, STRETCH_BLOCKS);
        at.inputs = input->floats + first * BLOCK_COLUMNS;
        for (size_t b = 0; b < count; b++) {
            const matrix_view matrix = {bands[b].matrix->layout, bands[b].matrix->data, .step = 1};
            panel_view panel;
            open_panel(&matrix, bands[b].panels.first + p, &panel);
            load_scales(&matrix, &panel, group, at.scales[b]);
            at.codes[b] = panel.codes + first * bits * LINE_BYTES;
            at.out[b] = bands[b].out + p * PANEL_ROWS;
            if (input->tokens > 1) widen_stretch(bits, &at, b, input);
        }
        if (input->tokens == 1) WITH_CONSTANT(together, count, MAX_BANDS, stream_stretch(bits, together, &at))
    }
}

/* The bands have the same codes and groups, and the first has no fewer panels than the second. */
static void multiply_minifloats(const cpu_band *bands, size_t count, const matrix_input *input) {
    for (size_t b = 0; b < count; b++)
        memset(bands[b].out, 0, input->tokens * sizeof(float[BAND_ROWS]));
    for (uint32_t p = 0; bands->panels.first + p < bands->panels.end; p++) {
        if (bands[count - 1].panels.first + p == bands[count - 1].panels.end) count--;
        WITH_FLAG(is_wide, bands->matrix->layout->encoding.bits == 8,
                  add_minifloats(is_wide ? 8 : 6, bands, count, p, input))
    }
}
