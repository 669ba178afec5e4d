/* Float weights times float inputs, in float32 throughout. A few tokens read the stored weights directly, and more
 * share one widening of them. Both add in the same order. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

enum { MAX_STREAMED_TOKENS = MIN_OF(FLOAT_TILE, 4), WIDENED_COLUMNS = 256 };

/* `pair` points at an even column; `odd` picks the one after it. */
ALWAYS_INLINE vf load_column(code_kind codes, const uint8_t *pair, size_t odd, size_t strip) {
    if (codes == CODES_F32) return vf_load(pair + odd * LINE_BYTES + strip * VECTOR_BYTES);
    vu words = vu_load(pair + strip * VECTOR_BYTES);
    if (codes == CODES_BF16) return (vf)(odd ? words & 0xffff0000 : words << 16);
    return vf_from_f16(__builtin_convertvector(odd ? words >> 16 : words, half_lanes));
}

ALWAYS_INLINE size_t pair_bytes(code_kind codes) {
    return codes == CODES_F32 ? 2 * LINE_BYTES : LINE_BYTES;
}

/* out[token][PANEL_ROWS] += inputs[token][columns] * weights[columns][PANEL_ROWS] */
typedef struct {
    const uint8_t *weights;
    size_t columns;
    const float *inputs;
    size_t input_stride;
    float *out;
    size_t out_stride;
} float_product;

/* Stored weights come in pairs of columns, and from memory. Widened ones come singly, and from the cache. */
ALWAYS_INLINE void add_float_tile(code_kind codes, bool is_stored, uint32_t tokens, float_product p) {
    const size_t together = is_stored ? 2 : 1;
    vf sums[FLOAT_TILE * STRIPS];
    UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
        sums[i] = vf_load(p.out + i / STRIPS * p.out_stride + i % STRIPS * LANES);
    }
    for (size_t k = 0; k < p.columns; k += together, p.weights += is_stored ? pair_bytes(codes) : LINE_BYTES) {
        if (is_stored) prefetch_range(p.weights + PREFETCH_BYTES, pair_bytes(codes));
        UNROLLED for (size_t odd = 0; odd < together; odd++) {
            UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
                vf input = vf_all(p.inputs[i / STRIPS * p.input_stride + k + odd]);
                sums[i] = vf_fma(load_column(codes, p.weights, odd, i % STRIPS), input, sums[i]);
            }
        }
    }
    UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
        vf_store(p.out + i / STRIPS * p.out_stride + i % STRIPS * LANES, sums[i]);
    }
}

__attribute__((noinline)) static void add_widened(float_product p, size_t count) {
    for (size_t t = 0; t < count; t += FLOAT_TILE) {
        WITH_CONSTANT(tokens, MIN_OF(FLOAT_TILE, count - t), FLOAT_TILE, add_float_tile(CODES_F32, false, tokens, p))
        p.inputs += FLOAT_TILE * p.input_stride;
        p.out += FLOAT_TILE * p.out_stride;
    }
}

static void add_panel_products(const float *panel, size_t depth, const float *rows, size_t stride, size_t count,
                               float *out) { // NOLINT(readability-non-const-parameter)
    add_widened((float_product){(const uint8_t *)panel, depth, rows, stride, out, PANEL_ROWS}, count);
}

ALWAYS_INLINE void add_floats(code_kind codes, float_product p, uint32_t count) {
    if (count <= MAX_STREAMED_TOKENS) {
        WITH_CONSTANT(tokens, count, MAX_STREAMED_TOKENS, add_float_tile(codes, true, tokens, p))
        return;
    }
    alignas(LINE_BYTES) float widened[WIDENED_COLUMNS * PANEL_ROWS];
    for (size_t first = 0; first < p.columns; first += WIDENED_COLUMNS) {
        size_t columns = MIN_OF(WIDENED_COLUMNS, p.columns - first);
        for (size_t k = 0; k < columns; k += 2, p.weights += pair_bytes(codes)) {
            __builtin_prefetch(p.weights + WIDENED_COLUMNS / 2 * pair_bytes(codes), 0, 2);
            UNROLLED for (size_t i = 0; i < 2 * STRIPS; i++) {
                vf_store(widened + k * PANEL_ROWS + i * LANES, load_column(codes, p.weights, i / STRIPS, i % STRIPS));
            }
        }
        add_widened((float_product){(uint8_t *)widened, columns, p.inputs + first, p.input_stride, p.out, p.out_stride},
                    count);
    }
}

static void multiply_floats(const cpu_band *bands, size_t count, const matrix_input *input) {
    for (const cpu_band *band = bands; band < bands + count; band++) {
        const matrix_layout *layout = band->matrix->layout;
        float_product p = {NULL, ROUND_UP(layout->columns, 2), input->floats, input->stride, band->out, BAND_ROWS};
        memset(band->out, 0, input->tokens * sizeof(float[BAND_ROWS]));
        for (uint32_t panel = band->panels.first; panel < band->panels.end; panel++, p.out += PANEL_ROWS) {
            p.weights = band->matrix->data + panel_offset(layout, panel);
            switch (layout->encoding.codes) {
            case CODES_BF16: add_floats(CODES_BF16, p, input->tokens); break;
            case CODES_F16: add_floats(CODES_F16, p, input->tokens); break;
            default: add_floats(CODES_F32, p, input->tokens);
            }
        }
    }
}
