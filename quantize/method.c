#include "quantize/method.h"

#include "common/half.h"
#include "common/memory.h"
#include "common/vectorize.h"
#include "format/encode.h"
#include "quantize/nf4.h"

#include <float.h>
#include <math.h>

enum { HQQ_PASSES = 20 };

/* HQQ (Badri and Shaji, 2023) shrinks residuals under the norm p with the penalty beta. Those below
 * beta^(-1 / (2 - p)) shrink to nothing. */
#define HQQ_NORM 0.7F
#define HQQ_BETA 10.0F
#define HQQ_SMALLEST_OUTLIER 0.17F

typedef struct {
    const float *values;
    size_t count;
    float low, high;
} weight_group;

/* Level n, from -middle to middle - 1, stands for n * scale + offset. */
typedef struct {
    float scale, offset, middle;
} grid;

ALWAYS_INLINE weight_group measure_group(const float *values, size_t count) {
    float low = values[0], high = values[0];
#pragma omp simd reduction(min : low) reduction(max : high)
    for (size_t i = 0; i < count; i++) {
        low = MIN_OF(values[i], low);
        high = MAX_OF(values[i], high);
    }
    return (weight_group){values, count, low, high};
}

/* A scale so small that its inverse would overflow turns every weight into level 0. */
ALWAYS_INLINE float inverse_of(float scale) {
    return fabsf(scale) < FLT_MIN ? 0 : 1 / scale;
}

ALWAYS_INLINE float round_to_bf16(float value) {
    return float_of_bf16(bf16_of_float(value));
}

ALWAYS_INLINE float nearest_level(float steps, float middle) {
    const float shifter = 0x1.8p23F; /* floats of this size are whole numbers, so the sum rounds, ties to even */
    float clamped = MIN_OF(MAX_OF(steps, -middle), middle - 1);
    return clamped + shifter - shifter;
}

/* The smallest scale at which the grid reaches both ends of the group. */
ALWAYS_INLINE grid grid_around(weight_group group, float offset, float middle) {
    float up = (group.high - offset) / MAX_OF(middle - 1, 1), down = (offset - group.low) / middle;
    return (grid){round_to_bf16(MAX_OF(up, down)), offset, middle};
}

ALWAYS_INLINE grid min_max_grid(weight_group group, float middle) {
    float step = (group.high - group.low) / (2 * middle - 1);
    return grid_around(group, round_to_bf16(group.low + middle * step), middle);
}

/* The part of the residuals that HQQ sets aside as outliers. */
static float hqq_outlier_sum(weight_group group, grid fit) {
    float sum = 0;
    for (size_t i = 0; i < group.count; i++) {
        float centred = group.values[i] - fit.offset;
        float residual = centred - nearest_level(centred / fit.scale, fit.middle) * fit.scale, size = fabsf(residual);
        if (size > HQQ_SMALLEST_OUTLIER)
            sum += copysignf(fmaxf(size - powf(size, HQQ_NORM - 1) / HQQ_BETA, 0), residual);
    }
    return sum;
}

/* Keeps the scale, and alternates between rounding and moving the offset to the mean residual. The levels enter only
 * through their sum, so a pass that leaves that unchanged has converged. */
ALWAYS_INLINE grid hqq_grid(weight_group group, grid fit) {
    float inverse = inverse_of(fit.scale), last_level_sum = INFINITY;
    if (inverse == 0) return fit;
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < group.count; i++)
        total += group.values[i];
    for (int pass = 0; pass < HQQ_PASSES; pass++) {
        float level_sum = 0;
#pragma omp simd reduction(+ : level_sum)
        for (size_t i = 0; i < group.count; i++)
            level_sum += nearest_level((group.values[i] - fit.offset) * inverse, fit.middle);
        if (level_sum == last_level_sum) break;
        last_level_sum = level_sum;
        float outliers = fit.scale / 2 > HQQ_SMALLEST_OUTLIER ? hqq_outlier_sum(group, fit) : 0;
        fit.offset = ((float)total - outliers - level_sum * fit.scale) / (float)group.count;
    }
    fit.offset = round_to_bf16(fit.offset);
    return fit;
}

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

ALWAYS_INLINE float choose_bf16(grid fit, float inverse, float value, int32_t *code) {
    (void)fit, (void)inverse;
    *code = bf16_of_float(value);
    return float_of_bf16((uint16_t)*code);
}

ALWAYS_INLINE float choose_f16(grid fit, float inverse, float value, int32_t *code) {
    (void)fit, (void)inverse;
    *code = f16_of_float(value);
    return float_of_f16((uint16_t)*code);
}

ALWAYS_INLINE void choose_codes(code_chooser *choose, weight_group group, grid fit, uint8_t *restrict bytes,
                                uint16_t *restrict halves, error_sums *sums) {
    /* Squares are summed in units of the largest weight, where they neither overflow nor vanish. */
    float unit = MAX_OF(MAX_OF(-group.low, group.high), FLT_MIN), per_unit = 1 / unit;
    float inverse = inverse_of(fit.scale), signal = 0, noise = 0;
#pragma omp simd reduction(+ : signal, noise)
    for (size_t i = 0; i < group.count; i++) {
        int32_t code;
        float value = group.values[i], error = (choose(fit, inverse, value, &code) - value) * per_unit;
        if (bytes) bytes[i] = (uint8_t)code;
        if (halves) halves[i] = (uint16_t)code;
        signal += (value * per_unit) * (value * per_unit);
        noise += error * error;
    }
    sums->signal += (double)signal * unit * unit;
    sums->noise += (double)noise * unit * unit;
}

/* Returns the group's entry among the panel's scales. */
ALWAYS_INLINE uint32_t encode_group(const row_encoder *encoder, size_t group_index, weight_group group, uint8_t *codes,
                                    error_sums *sums) {
    encoding stored = encoder->layout->encoding;
    if (encoder->method == METHOD_NF4) {
        grid fit = {.scale = MAX_OF(-group.low, group.high)};
        uint32_t entry = bits_of_float(fit.scale);
        if (stored.scales == SCALES_NESTED)
            entry = nested_scale_round(encoder->prefix + encoder->layout->nested_offset, group_index, &fit.scale);
        choose_codes(choose_nf4, group, fit, codes, NULL, sums);
        return entry;
    }
    float middle = (float)(1 << (stored.bits - 1));
    grid fit = encoder->method == METHOD_SYMMETRIC ? grid_around(group, 0, middle) : min_max_grid(group, middle);
    if (encoder->method == METHOD_HQQ) fit = hqq_grid(group, fit);
    choose_codes(choose_uniform, group, fit, codes, NULL, sums);
    return bf16_of_float(fit.scale) | (uint32_t)bf16_of_float(fit.offset) << 16;
}

__attribute__((nonnull)) VECTORIZED static void encode_groups(const row_encoder *encoder, uint32_t row,
                                                              const float *values, uint8_t *codes, uint8_t *panel,
                                                              error_sums *sums) {
    const matrix_layout *layout = encoder->layout;
    size_t width = (size_t)layout->group_blocks * BLOCK_COLUMNS;
    for (uint32_t group = 0; group < layout->groups; group++) {
        size_t first = group * width;
        weight_group members = measure_group(values + first, MIN_OF(width, layout->columns - first));
        uint32_t entry = encode_group(encoder, (size_t)row * layout->groups + group, members, codes + first, sums);
        panel_store_scale(layout, panel, row, group, entry);
    }
}

__attribute__((nonnull)) VECTORIZED static void encode_halves(code_kind kind, const float *values, size_t count,
                                                              uint16_t *halves, error_sums *sums) {
    weight_group row = measure_group(values, count);
    if (kind == CODES_BF16)
        choose_codes(choose_bf16, row, (grid){0}, NULL, halves, sums);
    else
        choose_codes(choose_f16, row, (grid){0}, NULL, halves, sums);
}

void encode_row(const row_encoder *encoder, uint32_t row, const float *values, void *scratch, uint8_t *panel,
                error_sums *sums) {
    const matrix_layout *layout = encoder->layout;
    if (layout->encoding.codes == CODES_F32)
        memcpy(scratch, values, layout->columns * sizeof *values);
    else if (encoding_is_float(layout->encoding))
        encode_halves(layout->encoding.codes, values, layout->columns, scratch, sums);
    else
        encode_groups(encoder, row, values, scratch, panel, sums);
    panel_store_codes(layout, panel, row, scratch);
}

float method_limit(const row_encoder *encoder) {
    if (encoder->method == METHOD_KEEP) return FLT_MAX;
    return encoder->layout->encoding.codes == CODES_F16 ? 65504 : 1e30F;
}

void matrix_write_prefix(const matrix_layout *layout, const float *group_peaks, uint8_t *prefix) {
    if (layout->encoding.codes == CODES_TABLE) memcpy(prefix, nf4_levels, sizeof nf4_levels);
    if (layout->encoding.scales == SCALES_NESTED)
        nested_scales_fit(group_peaks, (size_t)layout->rows * layout->groups, prefix + layout->nested_offset);
}
