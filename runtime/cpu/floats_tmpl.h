/* Float weights times float inputs, in float32 throughout. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

enum { MIN_TOKENS_TO_WIDEN = 3, WIDENED_COLUMNS = 256 };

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

ALWAYS_INLINE void add_streamed_floats(code_kind codes, const uint8_t *weights, size_t columns, const float *input,
                                       float *out) {
    vf sums[2][STRIPS] = {0};
    for (size_t k = 0; k < columns; k += 2, weights += pair_bytes(codes)) {
        UNROLLED for (size_t odd = 0; odd < 2; odd++) {
            if (odd * LINE_BYTES < pair_bytes(codes)) __builtin_prefetch(weights + PREFETCH_BYTES + odd * LINE_BYTES);
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                sums[odd][s] += load_column(codes, weights, odd, s) * input[k + odd];
            }
        }
    }
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        vf_store(out + s * LANES, sums[0][s] + sums[1][s]);
    }
}

ALWAYS_INLINE void add_float_tile(uint32_t tokens, const float *weights, size_t columns, const float *inputs,
                                  size_t stride, float *out) {
    vf sums[FLOAT_TILE * STRIPS];
    UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
        sums[i] = vf_load(out + i * LANES);
    }
    for (size_t k = 0; k < columns; k++) {
        UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
            sums[i] += vf_load(weights + k * PANEL_ROWS + i % STRIPS * LANES) * inputs[i / STRIPS * stride + k];
        }
    }
    UNROLLED for (size_t i = 0; i < tokens * STRIPS; i++) {
        vf_store(out + i * LANES, sums[i]);
    }
}

__attribute__((noinline)) static void add_panel_products(const float *panel, size_t depth, const float *rows,
                                                         size_t stride, size_t count, float *out) {
    for (size_t t = 0; t < count; t += FLOAT_TILE) {
        WITH_CONSTANT(tokens, MIN_OF(FLOAT_TILE, count - t), FLOAT_TILE,
                      add_float_tile(tokens, panel, depth, rows + t * stride, stride, out + t * PANEL_ROWS))
    }
}

ALWAYS_INLINE void add_floats(code_kind codes, const uint8_t *weights, size_t columns, const matrix_input *input,
                              float *out) {
    if (input->tokens < MIN_TOKENS_TO_WIDEN) {
        for (size_t t = 0; t < input->tokens; t++)
            add_streamed_floats(codes, weights, columns, input->floats + t * input->stride, out + t * PANEL_ROWS);
        return;
    }
    alignas(LINE_BYTES) float widened[WIDENED_COLUMNS * PANEL_ROWS];
    for (size_t first = 0; first < columns; first += WIDENED_COLUMNS) {
        size_t count = MIN_OF(WIDENED_COLUMNS, columns - first);
        for (size_t k = 0; k < count; k += 2, weights += pair_bytes(codes)) {
            __builtin_prefetch(weights + WIDENED_COLUMNS / 2 * pair_bytes(codes), 0, 2);
            UNROLLED for (size_t i = 0; i < 2 * STRIPS; i++) {
                vf_store(widened + k * PANEL_ROWS + i * LANES, load_column(codes, weights, i / STRIPS, i % STRIPS));
            }
        }
        add_panel_products(widened, count, input->floats + first, input->stride, input->tokens, out);
    }
}

static void multiply_floats(const cpu_matrix *matrix, uint32_t panel, const matrix_input *input, float *out) {
    const uint8_t *weights = matrix->data + panel_offset(matrix->layout, panel);
    size_t columns = ROUND_UP(matrix->layout->columns, 2);
    switch (matrix->layout->encoding.codes) {
    case CODES_BF16: add_floats(CODES_BF16, weights, columns, input, out); break;
    case CODES_F16: add_floats(CODES_F16, weights, columns, input, out); break;
    default: add_floats(CODES_F32, weights, columns, input, out);
    }
}
