#include "quantize/method.h"

#include "format/encode.h"
#include "quantize/hqq.h"
#include "quantize/nf4.h"

/* Chooses a code for `value`, and returns what it decodes to. */
typedef float code_chooser(grid fit, float inverse, float value, int32_t *code);

ALWAYS_INLINE float choose_uniform(grid fit, float inverse, float value, int32_t *code) {
    float level = nearest_level((value - fit.offset) * inverse, fit.middle);
    *code = (int32_t)(level + fit.middle);
    return level * fit.scale + fit.offset;
}

ALWAYS_INLINE float choose_nf4(grid fit, float inverse, float value, int32_t *code) {
    float level = nf4_levels[0];
    *code = 0;
    UNROLLED for (int i = 1; i < TABLE_ENTRIES; i++) {
        bool above = value * inverse > (nf4_levels[i - 1] + nf4_levels[i]) / 2;
        *code += above;
        level = above ? nf4_levels[i] : level;
    }
    return level * fit.scale;
}

ALWAYS_INLINE void choose_codes(code_chooser *choose, weight_group group, grid fit, uint8_t *restrict codes,
                                float *restrict decoded) {
    float inverse = inverse_of(fit.scale);
#pragma omp simd
    for (size_t i = 0; i < group.count; i++) {
        int32_t code;
        decoded[i] = choose(fit, inverse, group.values[i], &code);
        codes[i] = (uint8_t)code;
    }
}

/* Returns the group's entry among the panel's scales. */
ALWAYS_INLINE uint32_t encode_group(const row_encoder *encoder, size_t group_index, weight_group group, uint8_t *codes,
                                    float *decoded) {
    encoding stored = encoder->layout->encoding;
    if (encoder->method == METHOD_NF4) {
        grid fit = {.scale = MAX_OF(fabsf(group.low), fabsf(group.high))};
        uint32_t entry = bits_of_float(fit.scale);
        if (stored.scales == SCALES_NESTED)
            entry = nested_scale_round(encoder->prefix + encoder->layout->nested_offset, group_index, &fit.scale);
        choose_codes(choose_nf4, group, fit, codes, decoded);
        return entry;
    }
    float middle = (float)(1 << (stored.bits - 1));
    grid fit = encoder->method == METHOD_SYMMETRIC ? grid_around(group, 0, middle) : min_max_grid(group, middle);
    if (encoder->clipping)
        fit = clip_search(encoder->clipping, group_index % encoder->layout->groups, group, fit,
                          encoder->method == METHOD_HQQ);
    else if (encoder->method == METHOD_HQQ)
        fit = hqq_grid(group, fit);
    choose_codes(choose_uniform, group, fit, codes, decoded);
    return bf16_of_float(fit.scale) | (uint32_t)bf16_of_float(fit.offset) << 16;
}

VECTORIZED static void encode_groups(const row_encoder *encoder, uint32_t row, const row_buffers *data,
                                     uint8_t *panel) {
    const matrix_layout *layout = encoder->layout;
    size_t width = (size_t)layout->group_blocks * BLOCK_COLUMNS;
    for (uint32_t group = 0; group < layout->groups; group++) {
        size_t first = group * width;
        weight_group members = measure_group(data->values + first, MIN_OF(width, layout->columns - first));
        uint32_t entry = encode_group(encoder, (size_t)row * layout->groups + group, members,
                                      (uint8_t *)data->codes + first, data->decoded + first);
        panel_store_scale(layout, panel, row, group, entry);
    }
}

VECTORIZED static void encode_halves(code_kind kind, const float *restrict values, size_t count,
                                     uint16_t *restrict halves, float *restrict decoded) {
    for (size_t i = 0; i < count; i++) {
        halves[i] = kind == CODES_BF16 ? bf16_of_float(values[i]) : f16_of_float(values[i]);
        decoded[i] = kind == CODES_BF16 ? float_of_bf16(halves[i]) : float_of_f16(halves[i]);
    }
}

/* Squares are summed in units of the largest weight, where they neither overflow nor vanish. */
VECTORIZED static void sum_errors(const row_buffers *data, size_t count, error_sums *sums) {
    const float *values = data->values, *decoded = data->decoded;
    float unit = MAX_OF(data->largest, FLT_MIN), per_unit = 1 / unit, signal = 0, noise = 0;
#pragma omp simd reduction(+ : signal, noise)
    for (size_t i = 0; i < count; i++) {
        float value = values[i] * per_unit, error = (decoded[i] - values[i]) * per_unit;
        signal += value * value;
        noise += error * error;
    }
    sums->signal += (double)signal * unit * unit;
    sums->noise += (double)noise * unit * unit;
}

void add_row_errors(const row_buffers *data, size_t count, error_sums *sums) {
    sum_errors(data, count, sums);
}

void encode_row(const row_encoder *encoder, uint32_t row, const row_buffers *data, uint8_t *panel) {
    const matrix_layout *layout = encoder->layout;
    code_kind codes = layout->encoding.codes;
    if (codes == CODES_F32)
        memcpy(data->codes, data->values, layout->columns * sizeof(float));
    else if (encoding_is_float(layout->encoding))
        encode_halves(codes, data->values, layout->columns, data->codes, data->decoded);
    else
        encode_groups(encoder, row, data, panel);
    panel_store_codes(layout, panel, row, data->codes);
}

float method_limit(const row_encoder *encoder) {
    if (encoder->layout->encoding.codes == CODES_F16) return 65504;
    return encoder->method == METHOD_KEEP ? FLT_MAX : 1e30F;
}

void matrix_write_prefix(const matrix_layout *layout, const float *group_peaks, const float *column_scales,
                         uint8_t *prefix) {
    if (layout->encoding.column_scales)
        memcpy(prefix + column_scale_offset(layout), column_scales, layout->columns * sizeof *column_scales);
    if (layout->encoding.codes == CODES_TABLE) memcpy(prefix, nf4_levels, sizeof nf4_levels);
    if (layout->encoding.scales == SCALES_NESTED)
        nested_scales_fit(group_peaks, (size_t)layout->rows * layout->groups, prefix + layout->nested_offset);
}
