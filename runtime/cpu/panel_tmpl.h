/* Reads a quantized panel for the integer kernels: its codes as bytes, and the scales that go with them. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

/* The bytes of a table's first 16 entries and of its next 16, each in every 16. */
typedef struct {
    vu lower, upper;
} table_bytes;

/* What a matrix's bytes stand for, before their group's scale and offset: base + step * byte. */
typedef struct {
    const matrix_layout *layout;
    const uint8_t *data;
    table_bytes table;
    float base, step;
} matrix_view;

typedef struct {
    vf second_level[STRIPS]; /* of nested scales, for the groups below second_level_end */
    size_t second_level_end;
    const uint8_t *scales, *codes;
    size_t first_row;
} panel_view;

/* Some blocks of a row. */
typedef struct {
    uint32_t first, end;
} span;

/* Over a block, a row's weights are scale * byte + offset. */
typedef struct {
    vf scale, offset;
} strip_scales;

/* A piece is a run, half of one or a block: the longest of them that never meets two groups. */
ALWAYS_INLINE uint32_t piece_blocks_of(const matrix_layout *layout) {
    return layout->groups == 1 ? RUN_BLOCKS : 1U << __builtin_ctz(layout->group_blocks | RUN_BLOCKS);
}

ALWAYS_INLINE span span_at(const matrix_layout *layout, uint32_t first, uint32_t most) {
    return (span){first, MIN_OF(first + most, layout->blocks)};
}

/* A block's bytes with its share of the scales. Prefetching at this pace covers a panel in one even stream. */
ALWAYS_INLINE size_t pace_of(const matrix_layout *layout) {
    return DIV_UP(layout->panel_bytes, layout->blocks);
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

ALWAYS_INLINE vf load_every_second(const void *pairs, size_t first) {
    uint64_t both __attribute__((vector_size(2 * VECTOR_BYTES)));
    memcpy(&both, pairs, sizeof both);
    return (vf) __builtin_convertvector(both >> 32 * first, vu);
}

/* Groups must be asked for in rising order. */
ALWAYS_INLINE void load_scales(scale_kind kind, const matrix_view *matrix, panel_view *panel, size_t group,
                               strip_scales out[STRIPS]) {
    const uint8_t *entries = panel->scales + group * matrix->layout->group_bytes;
    if (kind == SCALES_NESTED && group >= panel->second_level_end) load_second_level(matrix, group, panel);
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        vf scale, offset = {0};
        switch (kind) {
        case SCALES_BF16_OFFSET:
            scale = (vf)(vu_load(entries + s * VECTOR_BYTES) << 16);
            offset = (vf)(vu_load(entries + s * VECTOR_BYTES) & 0xffff0000);
            break;
        case SCALES_BF16:
        case SCALES_BF16_SHIFT: {
            vu halves = load_halves(entries + s * sizeof(half_lanes));
            scale = (vf)(halves << 16);
            if (kind == SCALES_BF16_SHIFT) offset = scale * vf_from_vi(SHIFT_OF((vi)halves));
            break;
        }
        case SCALES_F24_ZERO:
            scale = (vf)(vu_load(entries + s * VECTOR_BYTES) & F24_BITS);
            offset = scale * vf_from_vi(ZERO_SHIFT_OF((vi)vu_load(entries + s * VECTOR_BYTES)));
            break;
        case SCALES_F32_OFFSET:
            scale = load_every_second(entries + 2 * s * VECTOR_BYTES, 0);
            offset = load_every_second(entries + 2 * s * VECTOR_BYTES, 1);
            break;
        case SCALES_F32: scale = vf_load(entries + s * VECTOR_BYTES); break;
        default: scale = load_nested_scales(matrix, entries + s * LANES, panel->second_level[s]);
        }
        out[s] = (strip_scales){scale * matrix->step, scale * matrix->base + offset};
    }
}

ALWAYS_INLINE void load_pieces_of_kind(scale_kind kind, const matrix_view *matrix, panel_view *panel, span part,
                                       strip_scales *restrict out, size_t stride) {
    const uint32_t piece_blocks = piece_blocks_of(matrix->layout), group_blocks = matrix->layout->group_blocks;
    uint32_t group = part.first / group_blocks;
    for (uint32_t block = part.first; block < part.end; block += piece_blocks, out += stride) {
        group += block == (group + 1) * group_blocks;
        load_scales(kind, matrix, panel, group, out);
    }
}

/* The scales of each piece, `stride` apart. */
__attribute__((noinline)) static void load_piece_scales(const matrix_view *matrix, panel_view *panel, span part,
                                                        strip_scales *out, size_t stride) {
    WITH_CONSTANT(kind, matrix->layout->encoding.scales, SCALE_KINDS - 1,
                  load_pieces_of_kind(kind, matrix, panel, part, out, stride))
}

/* How codes are stored. It is a constant wherever it is passed. */
typedef struct {
    code_kind codes;
    uint32_t bits;
    bool is_unpacked; /* unpacked codes are laid out as those of 8 bits, but need no change at all */
    uint32_t piece_blocks;
    term_form form;
} code_format;

/* One plane's bits of four columns, moved to start at bit `place` of their bytes. Other bits come along. */
ALWAYS_INLINE vu load_plane(uint32_t bits, uint32_t plane, const uint8_t *strip, uint32_t quad, uint32_t place) {
    vu words = vu_load(strip + PLANE_LINE(bits, plane, quad) * LINE_BYTES);
    uint32_t shift = PLANE_SHIFT(plane, quad);
    return shift >= place ? words >> (shift - place) : words << (place - shift);
}

/* Four columns of each lane's row, as the bytes that add_products() takes. */
ALWAYS_INLINE vu load_quad(code_format format, table_bytes table, const uint8_t *strip, uint32_t quad) {
    const bool has_upper = format.codes == CODES_CODEBOOK && format.bits > TABLE_BITS;
    vu codes = {0};
    UNROLLED for (uint32_t power = has_upper; power < 4; power++) {
        uint32_t plane = 1U << power, start = PLANE_START(format.bits, plane);
        if (format.bits & plane)
            codes |= load_plane(format.bits, plane, strip, quad, start) & PLANE_MASK(plane) << start;
    }
    if (has_upper)
        return pick_bytes(load_plane(format.bits, 1, strip, quad, 7), look_up(table.upper, codes),
                          look_up(table.lower, codes));
    if (format.codes != CODES_UNIFORM) return look_up(table.lower, codes);
    return format.bits == 8 && !format.is_unpacked ? codes ^ BYTE_BIAS * 0x01010101U : codes;
}

static matrix_view view_of_grid(const cpu_matrix *matrix) {
    int bits = (int)matrix->layout->encoding.bits;
    return (matrix_view){matrix->layout, matrix->data, .base = (float)((bits == 8 ? BYTE_BIAS : 0) - (1 << (bits - 1))),
                         .step = 1};
}

ALWAYS_INLINE vu repeat_entries(const void *levels) {
    vu repeated;
    UNROLLED for (size_t at = 0; at < VECTOR_BYTES; at += TABLE_ENTRIES) {
        memcpy((char *)&repeated + at, levels, TABLE_ENTRIES);
    }
    return repeated;
}

static matrix_view view_of_table(const cpu_matrix *matrix, const byte_table *table) {
    return (matrix_view){matrix->layout,
                         matrix->data,
                         {.lower = repeat_entries(table->levels) ^ BYTE_BIAS * 0x01010101U},
                         table->base + BYTE_BIAS * table->step,
                         table->step};
}

/* Its bytes have six bits, so they count as narrow weights and are exact. */
static matrix_view view_of_codebook(const cpu_matrix *matrix) {
    uint8_t levels[MAX_CODEBOOK_ENTRIES];
    for (size_t i = 0; i < MAX_CODEBOOK_ENTRIES; i++)
        levels[i] = (uint8_t)(matrix->layout->codebook[i] + CODEBOOK_REACH);
    return (matrix_view){matrix->layout,
                         matrix->data,
                         {repeat_entries(levels), repeat_entries(levels + TABLE_ENTRIES)},
                         -CODEBOOK_REACH,
                         1};
}
