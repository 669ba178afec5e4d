/* Six-bit floats times inputs of 16 bits. Every level is a whole number of sixteenths, up to 448, so a block's products
 * are summed as integers. That takes a quarter fewer operations than floats do, on more of the processor's units.
 *
 * One token reads the stored codes directly, and more share one widening of them. Both add in the same order. */
#pragma once

#include "runtime/cpu/stretch_tmpl.h"
#include "runtime/cpu/terms_tmpl.h"

enum { FLOAT6_BLOCK_BYTES = 6 * LINE_BYTES, SIXTEENTHS = 16 };

/* A value that is not finite makes the step so too, which carries it into the result. */
static void round_to_shorts(const float *values, size_t blocks, short_block *out) {
    for (const short_block *end = out + blocks; out < end; out++, values += BLOCK_COLUMNS) {
        vf peak = {0}, zero_or_nan = {0};
        UNROLLED for (size_t i = 0; i < BLOCK_COLUMNS; i += LANES) {
            peak = vf_max(peak, vf_abs(vf_load(values + i)));
            zero_or_nan += vf_load(values + i) * 0;
        }
        float step = MAX_OF(vf_largest(peak) * (1.0F / INT16_MAX), LEAST_SCALE);
        int32_t codes[BLOCK_COLUMNS];
        UNROLLED for (size_t i = 0; i < BLOCK_COLUMNS; i += LANES) {
            vf_store(codes + i, (vf)vi_round(vf_load(values + i) * (1 / step)));
        }
        UNROLLED for (size_t i = 0; i < BLOCK_COLUMNS; i++) {
            out->codes[i] = (int16_t)codes[i - i % QUAD_COLUMNS + i % 2 * 2 + i / 2 % 2];
        }
        out->step = step / SIXTEENTHS + vf_sum(zero_or_nan);
    }
}

/* A quad's even columns and its odd ones, in sixteenths. The sign and the exponent's top bit choose a factor, and that
 * bit also chooses the table in which the other four are looked up. */
ALWAYS_INLINE void widen_float6(const uint8_t *strip, uint32_t quad, vi out[2]) {
    static const uint8_t lower[TABLE_ENTRIES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28};
    static const uint8_t upper[TABLE_ENTRIES] = {4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56};
    static const int8_t factors[2][TABLE_ENTRIES] = {{1, 8, -1, -8, 1, 8, -1, -8, 1, 8, -1, -8, 1, 8, -1, -8},
                                                     {1, 1, 1, 1, 8, 8, 8, 8, -1, -1, -1, -1, -8, -8, -8, -8}};
    vu rest = load_plane(6, 4, strip, quad, 0) & PLANE_MASK(4);
    vu tops = load_plane(6, 2, strip, quad - quad % 2, 0) & PLANE_MASK(4); /* of two quads, which share this work */
    vu magnitudes = pick_bytes(load_plane(6, 2, strip, quad, 7), look_up(repeat_entries(upper), rest),
                               look_up(repeat_entries(lower), rest));
    multiply_bytes(magnitudes, look_up(repeat_entries(factors[quad % 2]), tops), out);
}

ALWAYS_INLINE vi add_quad(vi sums, const vi weights[2], const short_block *inputs, size_t quad) {
    UNROLLED for (size_t odd = 0; odd < 2; odd++) {
        sums = add_short_products(sums, weights[odd], vi_all_words(inputs->codes + quad * QUAD_COLUMNS + 2 * odd));
    }
    return in_register(sums);
}

ALWAYS_INLINE void stream_float6(uint32_t bands, const stretch *at, const matrix_input *input) {
    for (size_t b = 0; b < at->blocks; b++) {
        const short_block *inputs = input->shorts + at->first + b;
        UNROLLED for (size_t s = 0; s < bands * STRIPS; s++) {
            const uint8_t *block = at->codes[s / STRIPS] + b * FLOAT6_BLOCK_BYTES;
            if (s % STRIPS == 0) prefetch_range(block + PREFETCH_BYTES, FLOAT6_BLOCK_BYTES);
            vi sums = {0}, weights[2];
            UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
                widen_float6(block + s % STRIPS * VECTOR_BYTES, quad, weights);
                sums = add_quad(sums, weights, inputs, quad);
            }
            add_scaled(vf_from_vi(sums), at->scales[s / STRIPS][s % STRIPS].scale * inputs->step,
                       at->out[s / STRIPS] + s % STRIPS * LANES);
        }
    }
}

typedef struct {
    vi levels[STRETCH_BLOCKS][BLOCK_QUADS][STRIPS][2];
} widened_float6;

ALWAYS_INLINE void add_float6_tile(uint32_t tokens, const widened_float6 *weights, const stretch *at, size_t band,
                                   const short_block *inputs, float *out) {
    for (size_t b = 0; b < at->blocks; b++, inputs++) {
        vi sums[TILE_TERMS * STRIPS] = {0};
        UNROLLED for (size_t quad = 0; quad < BLOCK_QUADS; quad++) {
            UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
                sums[i] =
                    add_quad(sums[i], weights->levels[b][quad][i % STRIPS], inputs + i / STRIPS * at->row_blocks, quad);
            }
        }
        UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
            add_scaled(vf_from_vi(sums[i]),
                       at->scales[band][i % STRIPS].scale * inputs[i / STRIPS * at->row_blocks].step,
                       out + i / STRIPS * BAND_ROWS + i % STRIPS * LANES);
        }
    }
}

static void share_float6(const stretch *at, size_t band, const matrix_input *input) {
    widened_float6 weights;
    for (size_t b = 0; b < at->blocks; b++) {
        const uint8_t *block = at->codes[band] + b * FLOAT6_BLOCK_BYTES;
        prefetch_range(block + PREFETCH_BYTES, FLOAT6_BLOCK_BYTES);
        for (size_t s = 0; s < STRIPS; s++) {
            UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
                widen_float6(block + s * VECTOR_BYTES, quad, weights.levels[b][quad][s]);
            }
        }
    }
    for (size_t t = 0; t < input->tokens; t += TILE_TERMS) {
        WITH_CONSTANT(tokens, MIN_OF(TILE_TERMS, input->tokens - t), TILE_TERMS,
                      add_float6_tile(tokens, &weights, at, band, input->shorts + t * at->row_blocks + at->first,
                                      at->out[band] + t * BAND_ROWS))
    }
}
