#include "format/decode.h"

#include "common/half.h"
#include "common/memory.h"
#include "format/minifloat.h"
#include "format/rotation.h"

static float float_at(const uint8_t *bytes, size_t index) {
    return float_of_bits(word_at(bytes, index));
}

static float nested_scale(const matrix_layout *layout, const uint8_t *matrix, uint8_t code, size_t group_index) {
    const uint8_t *nested = matrix + layout->nested_offset;
    float second_level = float_at(nested + sizeof(nested_scales), group_index / NESTED_RUN);
    return float_at(nested, code) * second_level + float_at(nested + offsetof(nested_scales, mean), 0);
}

group_scale matrix_group_scale(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, uint32_t group) {
    const uint8_t *scales = matrix + panel_offset(layout, row / PANEL_ROWS) + (size_t)group * layout->group_bytes;
    size_t lane = row % PANEL_ROWS;
    switch (layout->encoding.scales) {
    case SCALES_BF16: return (group_scale){float_of_bf16(half_at(scales, lane)), 0};
    case SCALES_BF16_OFFSET:
        return (group_scale){float_of_bf16(half_at(scales, 2 * lane)), float_of_bf16(half_at(scales, 2 * lane + 1))};
    case SCALES_BF16_SHIFT: {
        uint16_t entry = half_at(scales, lane);
        return (group_scale){float_of_bf16(entry), float_of_bf16(entry) * (float)SHIFT_OF(entry)};
    }
    case SCALES_F24_ZERO: {
        float scale = float_of_bits(word_at(scales, lane) & F24_BITS);
        return (group_scale){scale, scale * (float)ZERO_SHIFT_OF((int32_t)scales[lane * sizeof(uint32_t)])};
    }
    case SCALES_F32_OFFSET: return (group_scale){float_at(scales, 2 * lane), float_at(scales, 2 * lane + 1)};
    case SCALES_F32: return (group_scale){float_at(scales, lane), 0};
    case SCALES_NESTED:
        return (group_scale){nested_scale(layout, matrix, scales[lane], (size_t)row * layout->groups + group), 0};
    default: return (group_scale){1, 0};
    }
}

/* `words` points at the row's word in the first line of a block, here and below. */
static uint32_t quad_codes(const uint8_t *words, uint32_t bits, uint32_t quad) {
    uint32_t codes = 0;
    for (uint32_t plane = 8; plane; plane /= 2) {
        if (!(bits & plane)) continue;
        uint32_t word = word_at(words, PLANE_LINE(bits, plane, quad) * PANEL_ROWS);
        codes |= (word >> PLANE_SHIFT(plane, quad) & PLANE_MASK(plane)) << PLANE_START(bits, plane);
    }
    return codes;
}

static float level_of(encoding stored, const uint8_t *table, uint8_t code) {
    switch (stored.codes) {
    case CODES_UNIFORM: return (float)(code - (1 << (stored.bits - 1)));
    case CODES_MINIFLOAT: return minifloat_level(stored.bits, code);
    default: return float_at(table, code);
    }
}

static void decode_codes(encoding stored, const uint8_t *table, const uint8_t *words, group_scale group,
                         float values[BLOCK_COLUMNS]) {
    for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
        uint32_t codes = quad_codes(words, stored.bits, quad);
        for (uint32_t i = 0; i < QUAD_COLUMNS; i++) {
            uint8_t code = (uint8_t)(codes >> 8 * i);
            values[quad * QUAD_COLUMNS + i] = level_of(stored, table, code) * group.scale + group.offset;
        }
    }
}

static void decode_floats(code_kind codes, const uint8_t *words, float values[BLOCK_COLUMNS]) {
    for (size_t column = 0; column < BLOCK_COLUMNS; column++) {
        if (codes == CODES_F32) {
            values[column] = float_at(words + column * LINE_BYTES, 0);
            continue;
        }
        uint16_t half = half_at(words + column / 2 * LINE_BYTES, column % 2);
        values[column] = codes == CODES_F16 ? float_of_f16(half) : float_of_bf16(half);
    }
}

static const uint8_t *first_word_of(const matrix_layout *layout, const uint8_t *matrix, uint32_t row) {
    return matrix + panel_offset(layout, row / PANEL_ROWS) + layout->scale_bytes + row % PANEL_ROWS * sizeof(uint32_t);
}

void matrix_read_codes(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, uint8_t *codes) {
    const uint8_t *words = first_word_of(layout, matrix, row);
    for (uint32_t first = 0; first < layout->columns; first += QUAD_COLUMNS) {
        uint32_t quad = quad_codes(words + (size_t)(first / BLOCK_COLUMNS) * layout->block_bytes, layout->encoding.bits,
                                   first / QUAD_COLUMNS % BLOCK_QUADS);
        memcpy(codes + first, &quad, MIN_OF((uint32_t)QUAD_COLUMNS, layout->columns - first));
    }
}

void matrix_decode_row(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, float *values) {
    const uint8_t *words = first_word_of(layout, matrix, row);
    const uint32_t *order = matrix_column_order(layout, matrix);
    if (order) memset(values, 0, layout->columns * sizeof *values);
    const uint8_t *table = layout->encoding.codes == CODES_TABLE ? matrix : (const uint8_t *)layout->codebook;
    for (uint32_t block = 0; block < layout->blocks; block++, words += layout->block_bytes) {
        float decoded[BLOCK_COLUMNS];
        if (encoding_is_float(layout->encoding))
            decode_floats(layout->encoding.codes, words, decoded);
        else
            decode_codes(layout->encoding, table, words,
                         matrix_group_scale(layout, matrix, row, block / layout->group_blocks), decoded);
        uint32_t first = block * BLOCK_COLUMNS;
        uint32_t count = MIN_OF((uint32_t)BLOCK_COLUMNS, layout->columns - first);
        if (!order) memcpy(values + first, decoded, count * sizeof(float));
        for (uint32_t i = 0; order && i < count; i++)
            values[MIN_OF(order[first + i], layout->columns - 1)] += decoded[i];
    }
    if (layout->encoding.rotated) unrotate_row(values, layout->columns);
    const float *column_scales = matrix_column_scales(layout, matrix);
    for (size_t column = 0; column_scales && column < layout->columns; column++)
        values[column] *= column_scales[column];
}
