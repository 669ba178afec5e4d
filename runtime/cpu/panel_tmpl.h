/* Reads a quantized panel for the integer kernels: its codes as bytes, and the scales that go with them. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

/* What a matrix's bytes stand for, before their group's scale and offset: base + step * byte. */
typedef struct {
    const matrix_layout *layout;
    const uint8_t *data;
    vu table; /* the bytes of its entries, in every 16 */
    float base, step;
} matrix_view;

typedef struct {
    vf second_level[STRIPS]; /* of nested scales, for the groups below second_level_end */
    size_t second_level_end;
    const uint8_t *scales, *codes;
    size_t first_row;
} panel_view;

/* Blocks that lie in one group and in one run. */
typedef struct {
    uint32_t first, end, group;
} span;

/* Over a span, a row's weights are scale * byte + offset. */
typedef struct {
    vf scale, offset;
} strip_scales;

ALWAYS_INLINE span span_after(const matrix_layout *layout, span last) {
    uint32_t group = last.group + (last.end == (last.group + 1) * layout->group_blocks);
    uint32_t group_end = (group + 1) * layout->group_blocks, run_end = (last.end / RUN_BLOCKS + 1) * RUN_BLOCKS;
    return (span){last.end, MIN_OF(MIN_OF(group_end, run_end), layout->blocks), group};
}

/* Where a span would lie in its panel, if each group's scales stood before its codes. Prefetching by this covers the
 * scales and the codes in one even stream. */
ALWAYS_INLINE size_t stream_offset(const matrix_layout *layout, span part) {
    return (size_t)part.first * layout->block_bytes + (size_t)part.group * layout->group_bytes;
}

ALWAYS_INLINE void open_panel(const matrix_view *matrix, uint32_t index, panel_view *panel) {
    panel->scales = matrix->data + panel_offset(matrix->layout, index);
    panel->codes = panel->scales + matrix->layout->scale_bytes;
    panel->first_row = (size_t)index * PANEL_ROWS;
    panel->second_level_end = 0;
}

ALWAYS_INLINE const nested_scales *nested_of(const matrix_view *matrix) {
    return (const void *)(matrix->data + matrix->layout->nested_offset);
}

/* A row keeps its second-level scale for up to 256 groups, so this is rare. */
__attribute__((noinline)) static void load_second_level(const matrix_view *matrix, size_t group, panel_view *panel) {
    const matrix_layout *layout = matrix->layout;
    const float *second_level = (const float *)(nested_of(matrix) + 1);
    size_t last = (size_t)layout->rows * layout->groups - 1, furthest = 0; /* rows of padding have none */
    for (size_t row = 0; row < PANEL_ROWS; row++) {
        size_t index = (panel->first_row + row) * layout->groups + group;
        panel->second_level[row / LANES][row % LANES] = second_level[MIN_OF(index, last) / NESTED_RUN];
        furthest = MAX_OF(furthest, index % NESTED_RUN);
    }
    panel->second_level_end = group + NESTED_RUN - furthest;
}

ALWAYS_INLINE vf load_nested_scales(const matrix_view *matrix, const uint8_t *entries, vf second_level) {
    vf mapped;
    UNROLLED for (size_t lane = 0; lane < LANES; lane++) {
        mapped[lane] = nested_of(matrix)->map[entries[lane]];
    }
    return mapped * second_level + nested_of(matrix)->mean;
}

/* Groups must be asked for in rising order. */
ALWAYS_INLINE void load_scales(const matrix_view *matrix, panel_view *panel, size_t group, strip_scales out[STRIPS]) {
    const uint8_t *entries = panel->scales + group * matrix->layout->group_bytes;
    scale_kind kind = matrix->layout->encoding.scales;
    if (kind == SCALES_NESTED && group >= panel->second_level_end) load_second_level(matrix, group, panel);
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        vf scale, offset = {0};
        switch (kind) {
        case SCALES_BF16_OFFSET:
            scale = (vf)(vu_load(entries + s * VECTOR_BYTES) << 16);
            offset = (vf)(vu_load(entries + s * VECTOR_BYTES) & 0xffff0000);
            break;
        case SCALES_BF16:
            scale = (vf)(__builtin_convertvector(halves_load(entries + s * sizeof(half_lanes)), vu) << 16);
            break;
        case SCALES_F32: scale = vf_load(entries + s * VECTOR_BYTES); break;
        default: scale = load_nested_scales(matrix, entries + s * LANES, panel->second_level[s]);
        }
        out[s] = (strip_scales){scale * matrix->step, scale * matrix->base + offset};
    }
}

/* How codes are stored. It is a constant wherever it is passed. */
typedef struct {
    uint32_t bits;
    bool has_table, is_unpacked; /* unpacked codes are laid out as those of 8 bits, but need no change at all */
    term_form form;
} code_format;

/* Four columns of each lane's row, as the bytes that add_products() takes. */
ALWAYS_INLINE vu load_quad(code_format format, vu table, const uint8_t *strip, uint32_t quad) {
    vu codes = {0};
    UNROLLED for (uint32_t power = 0; power < 4; power++) {
        uint32_t plane = 1U << power, start = PLANE_START(format.bits, plane), shift = PLANE_SHIFT(plane, quad);
        if (!(format.bits & plane)) continue;
        vu words = vu_load(strip + PLANE_LINE(format.bits, plane, quad) * LINE_BYTES);
        codes |= (shift >= start ? words >> (shift - start) : words << (start - shift)) & PLANE_MASK(plane) << start;
    }
    if (format.has_table) return look_up(table, codes);
    return format.bits == 8 && !format.is_unpacked ? codes ^ BYTE_BIAS * 0x01010101U : codes;
}

static matrix_view view_of_grid(const cpu_matrix *matrix) {
    int bits = (int)matrix->layout->encoding.bits;
    return (matrix_view){
        matrix->layout, matrix->data, {0}, (float)((bits == 8 ? BYTE_BIAS : 0) - (1 << (bits - 1))), 1};
}

static matrix_view view_of_table(const cpu_matrix *matrix, const byte_table *table) {
    matrix_view view = {matrix->layout, matrix->data, {0}, table->base + BYTE_BIAS * table->step, table->step};
    UNROLLED for (size_t at = 0; at < VECTOR_BYTES; at += TABLE_ENTRIES) {
        memcpy((char *)&view.table + at, table->levels, TABLE_ENTRIES);
    }
    view.table ^= BYTE_BIAS * 0x01010101U;
    return view;
}
