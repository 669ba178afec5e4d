#include "format/encoding.h"

#include "common/half.h"
#include "common/memory.h"

#include <inttypes.h>
#include <string.h>

const char *const code_kind_names[CODE_KINDS] = {
    [CODES_F32] = "f32",
    [CODES_F16] = "f16",
    [CODES_BF16] = "bf16",
    [CODES_UNIFORM] = "uniform",
    [CODES_TABLE] = "table",
    [CODES_CODEBOOK] = "codebook",
    [CODES_MINIFLOAT] = "minifloat",
};

const char *const scale_kind_names[SCALE_KINDS] = {
    [SCALES_NONE] = "none",
    [SCALES_BF16] = "bf16",
    [SCALES_BF16_OFFSET] = "bf16+offset",
    [SCALES_F32] = "f32",
    [SCALES_NESTED] = "nested",
    [SCALES_BF16_SHIFT] = "bf16+shift",
    [SCALES_F24_ZERO] = "f24+zero",
    [SCALES_F32_OFFSET] = "f32+offset",
};

const char *const input_kind_names[INPUT_KINDS] = {
    [INPUTS_FLOAT] = "float",
    [INPUTS_INT8] = "int8",
    [INPUTS_INT8_PROMPT] = "int8-prompt",
    [INPUTS_INT8_ASYMMETRIC] = "int8-asymmetric",
    [INPUTS_INT8_OUTLIERS] = "int8-outliers",
    [INPUTS_FLOAT8] = "float8",
};

static const struct {
    uint32_t min_bits, max_bits, table_bytes;
} code_traits[CODE_KINDS] = {
    [CODES_F32] = {32, 32, 0},
    [CODES_F16] = {16, 16, 0},
    [CODES_BF16] = {16, 16, 0},
    [CODES_UNIFORM] = {1, 8, 0},
    [CODES_TABLE] = {TABLE_BITS, TABLE_BITS, TABLE_ENTRIES * sizeof(float)},
    [CODES_CODEBOOK] = {MIN_CODEBOOK_BITS, MAX_CODEBOOK_BITS, 0},
    [CODES_MINIFLOAT] = {6, 8, 0},
};

/* Fitted to normally distributed weights under searched scales and shifts, by Lloyd's method and then in whole steps.
 * They are lopsided because a scale may be negative, which makes two tables of each. */
static const float codebooks[MAX_CODEBOOK_BITS + 1][MAX_CODEBOOK_ENTRIES] = {
    [2] = {-9, -2, 4, 12},
    [3] = {-16, -10, -6, -2, 2, 6, 11, 19},
    [4] = {-26, -21, -17, -13, -10, -7, -4, -1, 2, 5, 8, 11, 14, 18, 23, 31},
    [5] = {-21, -18, -16, -14, -12, -11, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1,
           0,   1,   2,   3,   4,   5,   6,   7,  8,  9,  10, 12, 14, 16, 18, 23},
};

static const uint32_t bytes_per_scale[SCALE_KINDS] = {
    [SCALES_NONE] = 0,   [SCALES_BF16] = 2,       [SCALES_BF16_OFFSET] = 4, [SCALES_F32] = 4,
    [SCALES_NESTED] = 1, [SCALES_BF16_SHIFT] = 2, [SCALES_F24_ZERO] = 4,    [SCALES_F32_OFFSET] = 8,
};

uint32_t zero_point_entry(float scale, uint32_t zero, uint32_t bits) {
    return bits_of_float(scale) | ((1U << (bits - 1)) - zero + (uint32_t)-LOWEST_ZERO_SHIFT);
}

bool encoding_equals(encoding a, encoding b) {
    return a.codes == b.codes && a.bits == b.bits && a.scales == b.scales && a.group == b.group &&
           a.column_scales == b.column_scales && encodings_prepare_alike(a, b);
}

encoding encoding_of_floats(code_kind codes) {
    return (encoding){.codes = codes, .bits = code_traits[codes].max_bits, .scales = SCALES_NONE};
}

static bool check_encoding(encoding stored, qerror *err) {
    const char *codes = code_kind_names[stored.codes];
    if (stored.bits < code_traits[stored.codes].min_bits || stored.bits > code_traits[stored.codes].max_bits ||
        (stored.codes == CODES_MINIFLOAT && stored.bits % 2))
        return fail(err, "%s codes cannot have %" PRIu32 " bits", codes, stored.bits);
    if (encoding_is_float(stored) != (stored.scales == SCALES_NONE) ||
        (stored.codes == CODES_MINIFLOAT && stored.scales != SCALES_BF16 && stored.scales != SCALES_F32))
        return fail(err, "%s codes cannot have scales of the kind %s", codes, scale_kind_names[stored.scales]);
    if (encoding_is_float(stored) && stored.group) return fail(err, "%s codes cannot have groups", codes);
    if (stored.rotated && (encoding_is_float(stored) || stored.column_scales))
        return fail(err, "a matrix of floats, or with column scales, cannot be rotated");
    if (stored.reordered && (encoding_is_float(stored) || stored.column_scales || stored.rotated))
        return fail(err, "a matrix of floats, with column scales or rotated cannot be reordered");
    if (stored.inputs != INPUTS_FLOAT && (encoding_is_float(stored) || stored.column_scales))
        return fail(err, "a matrix of floats, or with column scales, cannot round its inputs");
    if (stored.group % BLOCK_COLUMNS || stored.group > MAX_MATRIX_SIDE)
        return fail(err, "a group of %" PRIu32 " columns is not a multiple of 32 up to 2^24", stored.group);
    return true;
}

static size_t column_scale_bytes(const matrix_layout *layout) {
    return layout->encoding.column_scales || layout->encoding.reordered
               ? ROUND_UP(layout->columns * sizeof(float), LINE_BYTES)
               : 0;
}

size_t column_scale_offset(const matrix_layout *layout) {
    return layout->prefix_bytes - column_scale_bytes(layout);
}

bool matrix_layout_init(matrix_layout *layout, encoding stored, uint64_t rows, uint64_t columns, qerror *err) {
    if (!check_encoding(stored, err)) return false;
    if (!rows || !columns || rows > MAX_MATRIX_SIDE || columns > MAX_MATRIX_SIDE)
        return fail(err, "a matrix of %" PRIu64 " x %" PRIu64 " is outside the limits of 1 to %d a side", rows, columns,
                    MAX_MATRIX_SIDE);
    *layout = (matrix_layout){.encoding = stored, .rows = (uint32_t)rows, .columns = (uint32_t)columns};
    if (stored.codes == CODES_CODEBOOK) memcpy(layout->codebook, codebooks[stored.bits], sizeof layout->codebook);
    layout->panels = DIV_UP(layout->rows, PANEL_ROWS);
    layout->blocks = DIV_UP(layout->columns, BLOCK_COLUMNS);
    layout->group_blocks = stored.group ? stored.group / BLOCK_COLUMNS : layout->blocks;
    layout->groups = DIV_UP(layout->blocks, layout->group_blocks);
    layout->group_bytes = PANEL_ROWS * bytes_per_scale[stored.scales];
    layout->block_bytes = stored.bits * LINE_BYTES;

    layout->nested_offset = code_traits[stored.codes].table_bytes;
    size_t prefix = layout->nested_offset;
    if (stored.scales == SCALES_NESTED)
        prefix += sizeof(nested_scales) + DIV_UP(rows * layout->groups, NESTED_RUN) * sizeof(float);
    layout->prefix_bytes = ROUND_UP(prefix, LINE_BYTES) + column_scale_bytes(layout);
    layout->scale_bytes = ROUND_UP((size_t)layout->groups * layout->group_bytes, LINE_BYTES);
    layout->panel_bytes = layout->scale_bytes + (size_t)layout->blocks * layout->block_bytes;
    layout->bytes = panel_offset(layout, layout->panels);
    return true;
}
