/* Minifloat weights times float inputs. Codes become floats by way of f16, in the order in which they lie: a vector
 * holds four columns of a few rows, and a row's four sums are joined at the end of each stretch of columns.
 *
 * One token reads the stored codes directly, and more share one widening of them. Both add in the same order. */
#pragma once

#include "format/minifloat.h"
#include "runtime/cpu/panel_tmpl.h"

enum {
    STRETCH_BLOCKS = 8,
    LINE_VECTORS = STRIPS * QUAD_COLUMNS,
    MINIFLOAT_TILE = FLOAT_TILE * STRIPS / QUAD_COLUMNS, /* the tokens whose sums over one strip fit the registers */
};

typedef int8_t half_bytes __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef int16_t signed_shorts __attribute__((vector_size(VECTOR_BYTES)));

/* Some blocks of one group of one panel. */
typedef struct {
    const uint8_t *codes;
    size_t blocks;
    strip_scales scales[STRIPS];
    const float *inputs;
    float *out;
} stretch;

/* Each code with its sign on top of its byte. */
ALWAYS_INLINE vu load_signed_codes(uint32_t bits, const uint8_t *strip, uint32_t quad) {
    static const uint8_t top_bits[TABLE_ENTRIES] = {0, 0x10, 0x80, 0x90};
    if (bits == 8) return vu_load(strip + quad * LINE_BYTES);
    return look_up(repeat_entries(top_bits), load_plane(bits, 2, strip, quad, 0) & PLANE_MASK(2)) |
           (load_plane(bits, 4, strip, quad, 0) & PLANE_MASK(4));
}

/* A quad of a strip, in units of MINIFLOAT_UNIT. */
ALWAYS_INLINE void widen_quad(uint32_t bits, const uint8_t *strip, uint32_t quad, vf out[QUAD_COLUMNS]) {
    vu codes = load_signed_codes(bits, strip, quad);
    half_bytes parts[2];
    memcpy(parts, &codes, sizeof parts);
    UNROLLED for (size_t part = 0; part < 2; part++) {
        shorts wide = (shorts) __builtin_convertvector(parts[part], signed_shorts) << MINIFLOAT_SHIFT(bits);
        if (bits == 8) wide &= 0xbfff; /* the sign's second copy */
        half_lanes halves[2];
        memcpy(halves, &wide, sizeof halves);
        out[2 * part] = vf_from_f16(halves[0]);
        out[2 * part + 1] = vf_from_f16(halves[1]);
    }
}

ALWAYS_INLINE vf join_neighbours(vf first, vf second) {
    const vf both[] = {first, second};
    return load_every_second(both, 0) + load_every_second(both, 1);
}

ALWAYS_INLINE void add_strip(const vf sums[QUAD_COLUMNS], vf scale, float *out) {
    vf total = join_neighbours(join_neighbours(sums[0], sums[1]), join_neighbours(sums[2], sums[3]));
    vf_store(out, vf_fma(total, scale, vf_load(out)));
}

ALWAYS_INLINE void stream_stretch(uint32_t bits, const stretch *at) {
    vf sums[STRIPS][QUAD_COLUMNS] = {0};
    for (size_t b = 0; b < at->blocks; b++) {
        const uint8_t *block = at->codes + b * bits * LINE_BYTES;
        prefetch_range(block + PREFETCH_BYTES, bits * LINE_BYTES);
        UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
            vf inputs = vf_all_quads(at->inputs + b * BLOCK_COLUMNS + quad * QUAD_COLUMNS), weights[QUAD_COLUMNS];
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                widen_quad(bits, block + s * VECTOR_BYTES, quad, weights);
                UNROLLED for (size_t i = 0; i < QUAD_COLUMNS; i++) {
                    sums[s][i] = (vf)in_register((vi)vf_fma(weights[i], inputs, sums[s][i]));
                }
            }
        }
    }
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        add_strip(sums[s], at->scales[s].scale, at->out + s * LANES);
    }
}

/* One strip of a stretch. */
typedef struct {
    vf quads[STRETCH_BLOCKS * BLOCK_QUADS][QUAD_COLUMNS], scale;
    size_t count;
} widened_strip;

ALWAYS_INLINE void add_strip_tile(uint32_t tokens, const widened_strip *weights, const float *inputs, size_t stride,
                                  float *out) {
    vf sums[MINIFLOAT_TILE][QUAD_COLUMNS] = {0};
    for (size_t quad = 0; quad < weights->count; quad++) {
        vf factors[MINIFLOAT_TILE];
        UNROLLED for (size_t t = 0; t < tokens; t++) {
            factors[t] = vf_all_quads(inputs + t * stride + quad * QUAD_COLUMNS);
        }
        UNROLLED for (size_t i = 0; i < QUAD_COLUMNS; i++) {
            vf weight = (vf)in_register((vi)weights->quads[quad][i]);
            UNROLLED for (size_t t = 0; t < tokens; t++) {
                sums[t][i] = vf_fma(weight, factors[t], sums[t][i]);
            }
        }
    }
    UNROLLED for (size_t t = 0; t < tokens; t++) {
        add_strip(sums[t], weights->scale, out + t * BAND_ROWS);
    }
}

__attribute__((noinline)) static void add_strip_tiles(const widened_strip *weights, const float *inputs,
                                                      const matrix_input *input, float *out) {
    for (size_t t = 0; t < input->tokens; t += MINIFLOAT_TILE)
        WITH_CONSTANT(tokens, MIN_OF(MINIFLOAT_TILE, input->tokens - t), MINIFLOAT_TILE,
                      add_strip_tile(tokens, weights, inputs + t * input->stride, input->stride, out + t * BAND_ROWS))
}

ALWAYS_INLINE void widen_stretch(uint32_t bits, const stretch *at, const matrix_input *input) {
    widened_strip weights;
    weights.count = at->blocks * BLOCK_QUADS;
    prefetch_range(at->codes + PREFETCH_BYTES, at->blocks * bits * LINE_BYTES);
    for (size_t s = 0; s < STRIPS; s++) {
        for (size_t b = 0; b < at->blocks; b++) {
            UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
                widen_quad(bits, at->codes + b * bits * LINE_BYTES + s * VECTOR_BYTES, quad,
                           weights.quads[b * BLOCK_QUADS + quad]);
            }
        }
        weights.scale = at->scales[s].scale;
        add_strip_tiles(&weights, at->inputs, input, at->out + s * LANES);
    }
}

ALWAYS_INLINE void add_minifloats(uint32_t bits, const cpu_band *band, const matrix_input *input) {
    const matrix_layout *layout = band->matrix->layout;
    const matrix_view matrix = {layout, band->matrix->data, .step = MINIFLOAT_UNIT(bits)};
    for (uint32_t index = band->panels.first; index < band->panels.end; index++) {
        panel_view panel;
        open_panel(&matrix, index, &panel);
        stretch at = {.out = band->out + (index - band->panels.first) * PANEL_ROWS};
        for (size_t first = 0; first < layout->blocks; first += at.blocks) {
            size_t group = first / layout->group_blocks;
            at.blocks = MIN_OF(MIN_OF((group + 1) * layout->group_blocks, layout->blocks) - first, STRETCH_BLOCKS);
            at.codes = panel.codes + first * bits * LINE_BYTES;
            at.inputs = input->floats + first * BLOCK_COLUMNS;
            load_scales(&matrix, &panel, group, at.scales);
            if (input->tokens == 1)
                stream_stretch(bits, &at);
            else
                widen_stretch(bits, &at, input);
        }
    }
}

static void multiply_minifloats(const cpu_band *bands, size_t count, const matrix_input *input) {
    for (const cpu_band *band = bands; band < bands + count; band++) {
        memset(band->out, 0, input->tokens * sizeof(float[BAND_ROWS]));
        WITH_FLAG(is_wide, band->matrix->layout->encoding.bits == 8, add_minifloats(is_wide ? 8 : 6, band, input))
    }
}
