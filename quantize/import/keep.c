#include "quantize/import/keep.h"

#include "common/half.h"
#include "format/encode.h"

#include <inttypes.h>
#include <stdlib.h>

/* Our runs of second-level scales start anew in each slice, and follow the stored order of rows. */
static bool stays_nested(const coded_weight *weight, const qtensor *tensor) {
    return weight->nested.run == NESTED_RUN && weight->group == weight->run && !tensor->source_order.head_size &&
           (tensor->slices == 1 || weight->scales->shape.elements / tensor->slices % NESTED_RUN == 0);
}

static bool fits_bf16(const source_tensor *numbers) {
    return numbers->type == dtype_named("BF16") || numbers->type == dtype_named("F8_E8M0");
}

static scale_kind smallest_scales(const coded_weight *weight, const qtensor *tensor) {
    if (weight->kind == CODES_TABLE) return stays_nested(weight, tensor) ? SCALES_NESTED : SCALES_F32;
    if (weight->zeros.tensor) return weight->scales->type->bytes <= 2 ? SCALES_F24_ZERO : SCALES_F32_OFFSET;
    bool is_narrow = fits_bf16(weight->scales) && !(weight->scale_divisor > 0) && !weight->offsets_are_shifts;
    if (weight->offsets) return is_narrow && fits_bf16(weight->offsets) ? SCALES_BF16_OFFSET : SCALES_F32_OFFSET;
    return is_narrow ? SCALES_BF16 : SCALES_F32;
}

bool keep_encoding(const coded_weight *weight, const qtensor *tensor, encoding *stored, qerror *err) {
    uint32_t group = coded_groups(weight) == 1 ? 0 : weight->group;
    if (group % BLOCK_COLUMNS && weight->run)
        return fail(err, "its blocks of %" PRIu32 " weights run across rows of %" PRIu32, weight->run,
                    weight->codes.columns);
    if (group % BLOCK_COLUMNS) return fail(err, "its groups of %" PRIu32 " columns are no multiple of 32", group);
    if (weight->has_uneven_groups) return fail(err, "%s makes groups of unequal size", weight->group_index->name);
    *stored = (encoding){weight->kind,
                         weight->codes.bits,
                         smallest_scales(weight, tensor),
                         group,
                         .reordered = weight->group_index != NULL,
                         .inputs = weight->inputs};
    return true;
}

const char *keep_label(const coded_weight *weight, arena *memory) {
    const char *label = arena_format(memory, "kept:%s", weight->method);
    if (weight->kind == CODES_MINIFLOAT) label = arena_format(memory, "%s-e4m3", label);
    if (weight->kind == CODES_UNIFORM) label = arena_format(memory, "%s-%" PRIu32, label, weight->codes.bits);
    if (weight->run || coded_groups(weight) > 1)
        label = arena_format(memory, "%s-%" PRIu32, label, weight->run ? weight->run : weight->group);
    return weight->group_index ? arena_format(memory, "%s-actorder", label) : label;
}

/* The groups follow each other, each with its columns in rising order. */
static void write_order(const coded_matrix *source, uint32_t *order) {
    const coded_weight *weight = &source->weight;
    uint32_t *filled = must_alloc(coded_groups(weight), sizeof *filled);
    for (uint32_t column = 0; column < weight->codes.columns; column++) {
        uint32_t group = source->column_groups[column], place = group * weight->group + filled[group]++;
        if (place < weight->codes.columns) order[place] = column; /* unless the file changed since the plan */
    }
    free(filled);
}

void keep_write_prefix(const kept_slice *kept) {
    const coded_matrix *source = kept->source;
    const matrix_layout *layout = &kept->tensor->layout;
    if (layout->encoding.codes == CODES_TABLE) memcpy(kept->prefix, source->levels, sizeof(float[TABLE_ENTRIES]));
    if (layout->encoding.reordered)
        write_order(source, (uint32_t *)(void *)(kept->prefix + column_scale_offset(layout)));
    if (layout->encoding.scales != SCALES_NESTED) return;
    size_t runs = DIV_UP((size_t)layout->rows * layout->groups, NESTED_RUN);
    uint8_t *nested = memcpy(kept->prefix + layout->nested_offset, &source->nested, sizeof source->nested);
    memcpy(nested + sizeof source->nested, source->second_scales + kept->slice * runs, runs * sizeof(float));
}

static uint64_t scale_entry(const coded_matrix *source, const matrix_layout *layout, uint32_t row, uint32_t group) {
    if (layout->encoding.scales == SCALES_NESTED) return source->scale_codes[(size_t)row * layout->groups + group];
    coded_group found = coded_group_at(source, row, group);
    uint32_t bits = layout->encoding.bits;
    switch (layout->encoding.scales) {
    case SCALES_F24_ZERO: return zero_point_entry(found.scale, (uint32_t)(found.zero + (1 << (bits - 1))), bits);
    case SCALES_BF16:
    case SCALES_BF16_OFFSET: return bf16_of_float(found.scale) | (uint32_t)bf16_of_float(found.offset) << 16;
    default:
        return bits_of_float(found.scale) | (uint64_t)bits_of_float(found.offset - (float)found.zero * found.scale)
                                                << 32;
    }
}

static void copy_codes(const uint8_t *restrict from, const uint32_t *restrict order, size_t count,
                       uint8_t *restrict to) {
    if (!order) memcpy(to, from, count);
    for (size_t i = 0; order && i < count; i++)
        to[i] = from[order[i]];
}

void keep_write_panel(const kept_slice *kept, uint32_t first_row, uint8_t *scratch, uint8_t *panel) {
    const matrix_layout *layout = &kept->tensor->layout;
    uint32_t count = MIN_OF(PANEL_ROWS, layout->rows - first_row);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t row = kept->slice * layout->rows + source_row_of(kept->tensor, first_row + i);
        copy_codes(coded_row(kept->source, row), matrix_column_order(layout, kept->prefix), layout->columns,
                   scratch + i * row_code_bytes(layout));
        for (uint32_t group = 0; group < layout->groups; group++)
            panel_store_scale(layout, panel, i, group, scale_entry(kept->source, layout, row, group));
    }
    panel_store_codes(layout, panel, 0, count, scratch);
}
