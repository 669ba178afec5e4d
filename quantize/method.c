#include "quantize/method.h"

#include "format/encode.h"
#include "format/minifloat.h"
#include "format/tables.h"
#include "quantize/hqq.h"
#include "quantize/nested_scales.h"

/* Chooses a code for `value`, and returns what it decodes to. */
typedef float code_chooser(grid fit, float inverse, float value, int32_t *code);

ALWAYS_INLINE float choose_uniform(grid fit, float inverse, float value, int32_t *code) {
    float level = nearest_level((value - fit.offset) * inverse, fit.middle);
    *code = (int32_t)(level + fit.middle);
    return level * fit.scale + fit.offset;
}

/* A binary search by selection, which vectorizes: each step keeps the half of the levels that holds the nearest. */
ALWAYS_INLINE float choose_nf4(grid fit, float inverse, float value, int32_t *code) {
    const float *l = nf4_levels, twice = 2 * (value * inverse);
    bool top = twice > l[7] + l[8];
    float a0 = top ? l[8] : l[0], a1 = top ? l[9] : l[1], a2 = top ? l[10] : l[2], a3 = top ? l[11] : l[3];
    float a4 = top ? l[12] : l[4], a5 = top ? l[13] : l[5], a6 = top ? l[14] : l[6], a7 = top ? l[15] : l[7];
    bool upper = twice > a3 + a4;
    float b0 = upper ? a4 : a0, b1 = upper ? a5 : a1, b2 = upper ? a6 : a2, b3 = upper ? a7 : a3;
    bool high = twice > b1 + b2;
    float c0 = high ? b2 : b0, c1 = high ? b3 : b1;
    bool odd = twice > c0 + c1;
    *code = 8 * top + 4 * upper + 2 * high + odd;
    return (odd ? c1 : c0) * fit.scale;
}

/* The table's magnitudes are not in order, so this goes through them from the least up. */
ALWAYS_INLINE float choose_fp4(grid fit, float inverse, float value, int32_t *code) {
    static const int32_t rising[] = {0, 1, 6, 7, 4, 5, 2, 3};
    float twice = 2 * fabsf(value * inverse), level = 0;
    int32_t magnitude = 0;
    UNROLLED for (size_t i = 1; i < COUNT_OF(rising); i++) {
        bool is_nearer = twice > fp4_levels[rising[i - 1]] + fp4_levels[rising[i]];
        magnitude = is_nearer ? rising[i] : magnitude;
        level = is_nearer ? fp4_levels[rising[i]] : level;
    }
    bool is_negative = (value * inverse < 0) & (magnitude != 0);
    *code = magnitude + TABLE_ENTRIES / 2 * is_negative;
    return (is_negative ? -level : level) * fit.scale;
}

ALWAYS_INLINE float choose_fp6(grid fit, float inverse, float value, int32_t *code) {
    return minifloat_nearest(6, value * inverse, code) * fit.scale;
}

ALWAYS_INLINE float choose_float8(grid fit, float inverse, float value, int32_t *code) {
    return minifloat_nearest(8, value * inverse, code) * fit.scale;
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

ALWAYS_INLINE grid choose_grid(const row_encoder *encoder, size_t group_index, weight_group group) {
    grid_form form = grid_form_of(encoder->layout->encoding);
    if (encoder->clipping)
        return clip_search(encoder->clipping, group_index, group, form, encoder->method == METHOD_HQQ);
    switch (encoder->method) {
    case METHOD_SYMMETRIC: return symmetric_grid(group, form.middle);
    case METHOD_QUANTO: return quanto_grid(group, form.middle);
    case METHOD_HQQ: return hqq_grid(group, min_max_grid(group, form));
    case METHOD_MINIFLOAT:
        return (grid){
            .scale = round_to_bf16(MAX_OF(group.high, -group.low) / MINIFLOAT_LARGEST(encoder->layout->encoding.bits))};
    default: return min_max_grid(group, form);
    }
}

/* Returns the group's entry among the panel's scales. */
ALWAYS_INLINE uint32_t encode_group(const row_encoder *encoder, size_t group_index, weight_group group, uint8_t *codes,
                                    float *decoded) {
    encoding stored = encoder->layout->encoding;
    grid fit = choose_grid(encoder, group_index, group);
    if (stored.codes == CODES_UNIFORM)
        choose_codes(choose_uniform, group, fit, codes, decoded);
    else if (stored.bits == 8)
        choose_codes(choose_float8, group, fit, codes, decoded);
    else
        choose_codes(choose_fp6, group, fit, codes, decoded);
    return entry_of_grid(fit, stored);
}

VECTORIZED static void encode_groups(const row_encoder *encoder, uint32_t row, const row_buffers *data,
                                     uint8_t *panel) {
    const matrix_layout *layout = encoder->layout;
    size_t width = (size_t)layout->group_blocks * BLOCK_COLUMNS;
    for (uint32_t group = 0; group < layout->groups; group++) {
        size_t first = group * width;
        weight_group members = measure_group(data->values + first, MIN_OF(width, layout->columns - first));
        uint32_t entry = encode_group(encoder, group, members, (uint8_t *)data->codes + first, data->decoded + first);
        panel_store_scale(layout, panel, row, group, entry);
    }
}

VECTORIZED static void encode_codebook(const row_encoder *encoder, uint32_t row, const row_buffers *data,
                                       uint8_t *panel) {
    const matrix_layout *layout = encoder->layout;
    const codebook *book = encoder->book;
    for (uint32_t group = 0; group < layout->groups; group++) {
        size_t first = (size_t)group * layout->encoding.group,
               count = MIN_OF(layout->encoding.group, layout->columns - first);
        const float *values = data->values + first;
        uint16_t entry = codebook_search(book, values, count);
        grid fit = grid_of_entry(entry);
        float inverse = inverse_of(fit.scale), *restrict decoded = data->decoded + first;
        uint8_t *restrict codes = (uint8_t *)data->codes + first;
        int32_t places[MAX_GROUP];
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            places[i] = codebook_place(book, (values[i] - fit.offset) * inverse);
        for (size_t i = 0; i < count; i++) {
            codes[i] = book->codes[places[i]];
            decoded[i] = book->levels[places[i]] * fit.scale + fit.offset;
        }
        panel_store_scale(layout, panel, row, group, entry);
    }
}

VECTORIZED static void encode_table(const row_encoder *encoder, uint32_t row, const row_buffers *data, uint8_t *panel) {
    enum { AT_ONCE = 64 };
    const matrix_layout *layout = encoder->layout;
    size_t width = (size_t)layout->group_blocks * BLOCK_COLUMNS;
    bool is_nested = layout->encoding.scales == SCALES_NESTED;
    for (uint32_t start = 0; start < layout->groups; start += AT_ONCE) {
        uint32_t count = MIN_OF(AT_ONCE, layout->groups - start);
        size_t first_group = (size_t)row * layout->groups + start;
        float scales[AT_ONCE];
        uint8_t entries[AT_ONCE];
        if (is_nested) {
            memcpy(scales, encoder->group_peaks + first_group, count * sizeof *scales);
            nested_scales_round(encoder->prefix + layout->nested_offset, first_group, count, scales, entries);
        }
        for (uint32_t i = 0; i < count; i++) {
            size_t first = (start + i) * width;
            weight_group members = {data->values + first, .count = MIN_OF(width, layout->columns - first)};
            grid fit = {.scale = is_nested ? scales[i] : largest_magnitude(members.values, members.count)};
            if (encoder->method == METHOD_NF4)
                choose_codes(choose_nf4, members, fit, (uint8_t *)data->codes + first, data->decoded + first);
            else
                choose_codes(choose_fp4, members, fit, (uint8_t *)data->codes + first, data->decoded + first);
            panel_store_scale(layout, panel, row, start + i, is_nested ? entries[i] : bits_of_float(fit.scale));
        }
    }
}

VECTORIZED static void encode_halves(code_kind kind, const float *restrict values, size_t count,
                                     uint16_t *restrict halves, float *restrict decoded) {
    for (size_t i = 0; i < count; i++) {
        halves[i] = kind == CODES_BF16 ? bf16_of_float(values[i]) : f16_of_float(values[i]);
        decoded[i] = kind == CODES_BF16 ? float_of_bf16(halves[i]) : float_of_f16(halves[i]);
    }
}

ALWAYS_INLINE void add_squares(const float *values, const float *decoded, size_t count, float per_unit,
                               float *restrict signal, float *restrict noise) {
    for (size_t i = 0; i < count; i++) {
        float value = values[i] * per_unit, error = (decoded[i] - values[i]) * per_unit;
        signal[i] += value * value;
        noise[i] += error * error;
    }
}

/* Squares are summed in units of the largest weight, where they neither overflow nor vanish. */
VECTORIZED static void sum_errors(const row_buffers *data, size_t count, error_sums *sums) {
    const float *values = data->values, *decoded = data->decoded;
    enum { PARTS = 32 }; /* sums side by side, so that none waits for its last addition */
    float unit = MAX_OF(data->largest, FLT_MIN), per_unit = 1 / unit, signal[PARTS] = {0}, noise[PARTS] = {0};
    size_t first = 0;
    for (; first + PARTS <= count; first += PARTS)
        add_squares(values + first, decoded + first, PARTS, per_unit, signal, noise);
    add_squares(values + first, decoded + first, count - first, per_unit, signal, noise);
    float signal_sum = 0, noise_sum = 0;
#pragma omp simd reduction(+ : signal_sum, noise_sum)
    for (size_t i = 0; i < PARTS; i++) {
        signal_sum += signal[i];
        noise_sum += noise[i];
    }
    sums->signal += (double)signal_sum * unit * unit;
    sums->noise += (double)noise_sum * unit * unit;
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
    else if (encoder->method == METHOD_CODEBOOK)
        encode_codebook(encoder, row, data, panel);
    else
        (codes == CODES_TABLE ? encode_table : encode_groups)(encoder, row, data, panel);
}

float method_limit(const row_encoder *encoder) {
    if (encoder->layout->encoding.codes == CODES_F16) return 65504;
    return encoder->method == METHOD_KEEP ? FLT_MAX : 1e30F;
}

void matrix_write_prefix(const row_encoder *encoder, const float *column_scales, uint8_t *prefix) {
    const matrix_layout *layout = encoder->layout;
    if (layout->encoding.column_scales)
        memcpy(prefix + column_scale_offset(layout), column_scales, layout->columns * sizeof *column_scales);
    if (layout->encoding.codes == CODES_TABLE)
        memcpy(prefix, encoder->method == METHOD_NF4 ? nf4_levels : fp4_levels, sizeof nf4_levels);
    if (layout->encoding.scales == SCALES_NESTED)
        nested_scales_fit(encoder->group_peaks, (size_t)layout->rows * layout->groups, prefix + layout->nested_offset);
}
