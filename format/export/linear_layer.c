#include "format/export/linear_layer.h"

#include "common/half.h"
#include "common/memory.h"
#include "format/decode.h"

#include <math.h>
#include <stdlib.h>

#define LEAST_NORMAL_F16 0x1p-14F

static float middle_code(const linear_layer *layer) {
    return (float)(1U << (layer->encoding.bits - 1));
}

/* Any whole number, or NaN. */
static float nearest_zero(group_scale grid, float middle) {
    return grid.offset == 0 ? middle : middle - rintf(grid.offset / grid.scale);
}

static bool is_zero_point(float zero, group_scale grid, float middle) {
    return zero >= 0 && zero < 2 * middle && (middle - zero) * grid.scale == grid.offset;
}

static float shift_of(group_scale grid, float middle) {
    return middle * grid.scale - grid.offset;
}

static unsigned facts_of(group_scale grid, float middle) {
    float zero = nearest_zero(grid, middle);
    unsigned facts = 0;
    if (grid.offset != 0) facts |= HAS_OFFSET;
    if (!is_zero_point(zero, grid, middle)) facts |= HAS_REAL_OFFSET;
    if (zero == 0) facts |= HAS_ZERO_AT_CODE_0;
    if (float_of_bf16(bf16_of_float(grid.scale)) != grid.scale) facts |= HAS_SCALE_BEYOND_BF16;
    if (float_of_f16(f16_of_float(grid.scale)) != grid.scale)
        facts |= fabsf(grid.scale) < LEAST_NORMAL_F16 ? HAS_SCALE_BELOW_F16 : HAS_SCALE_BEYOND_F16;
    if (shift_of(grid, middle) != (double)middle * grid.scale - grid.offset) facts |= HAS_SHIFT_BEYOND_F32;
    return facts;
}

static const uint8_t *slice_holding(const linear_layer *layer, size_t row) {
    return layer->matrix + row / layer->tensor->layout.rows * layer->tensor->layout.bytes;
}

static unsigned find_facts(const linear_layer *layer) {
    const matrix_layout *layout = &layer->tensor->layout;
    unsigned facts = 0;
#pragma omp parallel for reduction(| : facts)
    for (uint32_t row = 0; row < layer->rows; row++) {
        const uint8_t *slice = slice_holding(layer, row);
        for (uint32_t group = 0; group < layout->groups; group++)
            facts |= facts_of(matrix_group_scale(layout, slice, row % layout->rows, group), middle_code(layer));
    }
    return facts;
}

static bool names_each_column_once(const uint32_t *order, uint32_t columns) {
    bool *is_named = must_alloc(columns, sizeof *is_named);
    uint32_t count = 0;
    for (; count < columns && order[count] < columns && !is_named[order[count]]; count++)
        is_named[order[count]] = true;
    free(is_named);
    return count == columns;
}

bool linear_layer_open(linear_layer *layer, const qfile *file, const qtensor *tensor, qerror *err) {
    const matrix_layout *layout = &tensor->layout;
    if ((uint64_t)tensor->slices * layout->rows > MAX_MATRIX_SIDE)
        return fail(err, "%s: %s has more than %d rows", qfile_path(file), tensor->name, MAX_MATRIX_SIDE);
    if (!qfile_check(file, tensor->offset, tensor->bytes, err)) return false;
    *layer = (linear_layer){
        .tensor = tensor,
        .matrix = qfile_data(file, tensor->offset),
        .encoding = layout->encoding,
        .rows = tensor->slices * layout->rows,
        .columns = layout->columns,
        .group = layout->groups == 1 ? layout->columns : common_divisor(layout->encoding.group, layout->columns),
    };
    layer->facts = find_facts(layer);
    const uint32_t *order = matrix_column_order(layout, layer->matrix);
    return !order || names_each_column_once(order, layer->columns) ||
           fail(err, "%s: the order of %s does not name each column once", qfile_path(file), tensor->name);
}

static void unpack_scales(const unpacked_layer *out, const uint8_t *slice, uint32_t row, size_t place) {
    const matrix_layout *layout = &out->layer->tensor->layout;
    float middle = middle_code(out->layer);
    for (uint32_t group = 0; group < out->groups; group++) {
        uint32_t stored_group = group * out->layer->group / (layout->group_blocks * BLOCK_COLUMNS);
        group_scale grid = matrix_group_scale(layout, slice, row, stored_group);
        size_t at = place * out->groups + group;
        out->scales[at] = grid.scale;
        out->shifts[at] = shift_of(grid, middle);
        out->zeros[at] = out->layer->facts & HAS_REAL_OFFSET ? 0 : (uint8_t)nearest_zero(grid, middle);
    }
}

unpacked_layer layer_unpack(const linear_layer *layer) {
    const matrix_layout *layout = &layer->tensor->layout;
    const uint32_t *order = matrix_column_order(layout, layer->matrix);
    unpacked_layer out = {
        .layer = layer, .rows = layer->rows, .columns = layer->columns, .groups = layer_groups(layer)};
    out.codes = must_resize(NULL, out.rows, out.columns);
    out.scales = must_resize(NULL, out.rows * out.groups, sizeof *out.scales);
    out.shifts = must_resize(NULL, out.rows * out.groups, sizeof *out.shifts);
    out.zeros = must_resize(NULL, out.rows, out.groups);
#pragma omp parallel
    {
        uint8_t *stored = must_alloc(out.columns, 1);
#pragma omp for
        for (size_t r = 0; r < out.rows; r++) {
            uint32_t row = (uint32_t)(r % layout->rows);
            size_t place = r - row + source_row_of(layer->tensor, row);
            uint8_t *codes = out.codes + place * out.columns;
            matrix_read_codes(layout, slice_holding(layer, r), row, order ? stored : codes);
            for (size_t column = 0; order && column < out.columns; column++)
                codes[order[column]] = stored[column];
            unpack_scales(&out, slice_holding(layer, r), row, place);
        }
        free(stored);
    }
    return out;
}

void unpacked_layer_free(unpacked_layer *unpacked) {
    free(unpacked->codes);
    free(unpacked->scales);
    free(unpacked->shifts);
    free(unpacked->zeros);
}
