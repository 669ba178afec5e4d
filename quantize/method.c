#include "quantize/method.h"

#include "common/half.h"
#include "common/memory.h"
#include "common/vectorize.h"
#include "format/encode.h"
#include "quantize/nf4.h"

#include <assert.h>
#include <float.h>
#include <math.h>

enum {
    HQQ_PASSES = 20,
    HQQ_FRACTION_BITS = 7, /* it iterates on shorts that count 128ths of a step */
    MAX_GROUP = 256,
};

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

/* Compilers reduce integers far better than floats. As signed integers, the bits of positive floats are in order, and
 * those of negative ones lie below them in reverse. */
ALWAYS_INLINE weight_group measure_group(const float *values, size_t count) {
    int32_t least = INT32_MAX, most = INT32_MIN;
    uint32_t most_negative = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(values[i]);
        least = MIN_OF((int32_t)bits, least);
        most = MAX_OF((int32_t)bits, most);
        most_negative = MAX_OF(bits, most_negative);
    }
    return (weight_group){values, count, float_of_bits(least < 0 ? most_negative : (uint32_t)least),
                          float_of_bits((uint32_t)(most < 0 ? least : most))};
}

/* A scale so small that its inverse would overflow turns every weight into level 0. */
ALWAYS_INLINE float inverse_of(float scale) {
    return fabsf(scale) < FLT_MIN ? 0 : 1 / scale;
}

ALWAYS_INLINE float round_to_bf16(float value) {
    return float_of_bf16(bf16_of_float(value));
}

ALWAYS_INLINE float round_to_whole(float value) {
    return value + ROUNDING_SHIFTER - ROUNDING_SHIFTER;
}

ALWAYS_INLINE float nearest_level(float steps, float middle) {
    return round_to_whole(MIN_OF(MAX_OF(steps, -middle), middle - 1));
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

/* Keeps the scale, and alternates between rounding and moving the offset by the mean residual. */
ALWAYS_INLINE grid hqq_grid(weight_group group, grid start) {
    const float unit = 1 << HQQ_FRACTION_BITS;
    float inverse = inverse_of(start.scale);
    if (inverse == 0) return start;
    assert(group.count <= MAX_GROUP);
    int16_t places[MAX_GROUP], lowest = (int16_t)-start.middle, highest = (int16_t)(start.middle - 1);
    int32_t place_sum = 0;
    for (size_t i = 0; i < group.count; i++) {
        places[i] = (int16_t)round_to_whole((group.values[i] - start.offset) * inverse * unit);
        place_sum += places[i];
    }
    grid fit = start;
    for (int pass = 0, shift = 0, last = INT32_MAX; pass < HQQ_PASSES && shift != last; pass++) {
        int16_t level_sum = 0, bias = (int16_t)((1 << HQQ_FRACTION_BITS) / 2 - shift);
        for (size_t i = 0; i < group.count; i++) {
            int16_t level = (int16_t)((int16_t)(places[i] + bias) >> HQQ_FRACTION_BITS);
            level = (int16_t)MAX_OF(level, lowest);
            level_sum = (int16_t)(level_sum + MIN_OF(level, highest));
        }
        float residuals = (float)place_sum - (float)level_sum * unit;
        if (fit.scale / 2 > HQQ_SMALLEST_OUTLIER) residuals -= hqq_outlier_sum(group, fit) * inverse * unit;
        float mean = residuals / (float)group.count;
        fit.offset = start.offset + mean / unit * start.scale;
        last = shift;
        shift = (int)round_to_whole(mean + 0.5F); /* the half makes up for ties, which all go upward */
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
    if (encoder->method == METHOD_HQQ) fit = hqq_grid(group, fit);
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
VECTORIZED static void add_errors(const row_buffers *data, size_t count, error_sums *sums) {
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

void encode_row(const row_encoder *encoder, uint32_t row, const row_buffers *data, uint8_t *panel, error_sums *sums) {
    const matrix_layout *layout = encoder->layout;
    code_kind codes = layout->encoding.codes;
    if (codes == CODES_F32)
        memcpy(data->codes, data->values, layout->columns * sizeof(float));
    else if (encoding_is_float(layout->encoding))
        encode_halves(codes, data->values, layout->columns, data->codes, data->decoded);
    else
        encode_groups(encoder, row, data, panel);
    panel_store_codes(layout, panel, row, data->codes);
    if (encoder->method != METHOD_KEEP) add_errors(data, layout->columns, sums);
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
