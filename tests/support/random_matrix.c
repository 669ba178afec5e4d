#include "tests/support/random_matrix.h"

#include "common/half.h"
#include "format/minifloat.h"
#include "format/writer.h"
#include "tests/support/check.h"
#include "tests/support/tiny_model.h"

#include <math.h>

const encoding sample_encodings[] = {
    {CODES_UNIFORM, 4, SCALES_BF16_OFFSET, .group = 128},
    {CODES_UNIFORM, 8, SCALES_BF16, .group = 0},
    {CODES_TABLE, 4, SCALES_NESTED, .group = 64},
    {CODES_BF16, 16, SCALES_NONE, .group = 0},
    {CODES_UNIFORM, 6, SCALES_BF16_OFFSET, .group = 256},
    {CODES_F16, 16, SCALES_NONE, .group = 0},
    {CODES_F32, 32, SCALES_NONE, .group = 0},
    {CODES_UNIFORM, 8, SCALES_BF16_OFFSET, .group = 64},
    {CODES_UNIFORM, 4, SCALES_BF16_OFFSET, .group = 32},
    {CODES_TABLE, 4, SCALES_F32, .group = 32},
    {CODES_UNIFORM, 1, SCALES_BF16, .group = 32},
    {CODES_UNIFORM, 2, SCALES_BF16_OFFSET, .group = 96},
    {CODES_UNIFORM, 3, SCALES_F32, .group = 128},
    {CODES_UNIFORM, 5, SCALES_NESTED, .group = 32},
    {CODES_UNIFORM, 7, SCALES_BF16_OFFSET, .group = 0},
    {CODES_CODEBOOK, 4, SCALES_BF16_SHIFT, .group = 32},
    {CODES_CODEBOOK, 5, SCALES_BF16_SHIFT, .group = 128, .rotated = true},
    {CODES_CODEBOOK, 3, SCALES_BF16_SHIFT, .group = 64, .rotated = true},
    {CODES_CODEBOOK, 2, SCALES_BF16_SHIFT, .group = 256},
    {CODES_UNIFORM, 6, SCALES_BF16_SHIFT, .group = 128, .rotated = true},
    {CODES_UNIFORM, 8, SCALES_BF16_SHIFT, .group = 160, .rotated = true},
    {CODES_UNIFORM, 4, SCALES_F24_ZERO, .group = 64},
    {CODES_UNIFORM, 4, SCALES_F32_OFFSET, .group = 96},
    {CODES_MINIFLOAT, 8, SCALES_F32, .group = 128},
    {CODES_MINIFLOAT, 6, SCALES_BF16, .group = 0},
    {CODES_MINIFLOAT, 6, SCALES_F32, .group = 96},
    {CODES_UNIFORM, 5, SCALES_BF16_OFFSET, .group = 192},
    {0},
};

static void append_float(buffer *out, code_kind type, float value) {
    uint32_t bits = type == CODES_F32   ? bits_of_float(value)
                    : type == CODES_F16 ? f16_of_float(value)
                                        : bf16_of_float(value);
    buffer_append(out, &bits, type == CODES_F32 ? 4 : 2);
}

static void pad_with_noise(buffer *out, size_t size, random_state *random) {
    while (out->size < size)
        *buffer_extend(out, 1) = (char)random_next(random);
}

static float around(float middle, random_state *random) {
    return middle * (float)(0.5 + random_unit(random));
}

/* The same for all matrices of a width, as a stack needs. */
static void append_order(buffer *out, uint32_t columns) {
    uint32_t *order = (void *)buffer_extend(out, columns * sizeof *order);
    random_state random = {columns};
    for (uint32_t i = 0; i < columns; i++) {
        size_t other = random_below(&random, i + 1);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

static void append_prefix(buffer *out, const matrix_layout *layout, float scale, random_state *random) {
    for (int i = 0; layout->encoding.codes == CODES_TABLE && i < TABLE_ENTRIES; i++)
        append_float(out, CODES_F32, (float)(2 * random_unit(random) - 1));
    for (int i = 0; layout->encoding.scales == SCALES_NESTED && i < NESTED_MAP_ENTRIES; i++)
        append_float(out, CODES_F32, (float)(random_unit(random) - 0.5) / 2);
    while (out->size < column_scale_offset(layout))
        append_float(out, CODES_F32, around(scale, random));
    if (layout->encoding.reordered) append_order(out, layout->columns);
    while (out->size < layout->prefix_bytes)
        append_float(out, CODES_F32, around(1, random));
}

static void append_entry(buffer *out, encoding stored, float scale, random_state *random) {
    code_kind type = stored.scales == SCALES_F32 || stored.scales == SCALES_F32_OFFSET ? CODES_F32 : CODES_BF16;
    scale = around(scale, random);
    if (stored.scales == SCALES_F24_ZERO) {
        uint32_t entry = zero_point_entry(float_of_bits(bits_of_float(scale) & F24_BITS),
                                          random_below(random, 1U << stored.bits), stored.bits);
        buffer_append(out, &entry, sizeof entry);
        return;
    }
    append_float(out, type, scale);
    if (stored.scales == SCALES_BF16_OFFSET || stored.scales == SCALES_F32_OFFSET)
        append_float(out, type, 0.03F * random_normal(random));
}

static void append_panel(buffer *out, const matrix_layout *layout, float scale, random_state *random) {
    size_t start = out->size;
    encoding stored = layout->encoding;
    for (size_t i = 0;
         stored.scales != SCALES_NONE && stored.scales != SCALES_NESTED && i < (size_t)layout->groups * PANEL_ROWS; i++)
        append_entry(out, stored, stored.scales == SCALES_BF16_SHIFT && i % 3 == 0 ? -scale : scale, random);
    while (stored.scales == SCALES_NONE && out->size < start + layout->panel_bytes)
        append_float(out, stored.codes, 0.1F * random_normal(random));
    pad_with_noise(out, start + layout->panel_bytes, random);
    for (size_t at = start + layout->scale_bytes; stored.codes == CODES_MINIFLOAT && at < out->size; at++)
        if (stored.bits == 8 && (out->data[at] & 0x7f) == 0x7f) out->data[at]--;
}

qfile *random_matrices(const char *path, const matrix_request *requests, size_t count) {
    qerror err;
    arena memory = {0};
    qtensor *tensors = arena_alloc(&memory, count, sizeof *tensors);
    for (size_t i = 0; i < count; i++) {
        tensors[i] = (qtensor){arena_format(&memory, "%zu", i),
                               shape_of(requests[i].rows, requests[i].columns, 0),
                               dtype_named("F32"),
                               "random",
                               INFINITY,
                               .is_matrix = true,
                               .slices = 1};
        assert_ok(
            matrix_layout_init(&tensors[i].layout, requests[i].encoding, requests[i].rows, requests[i].columns, &err));
        assert_ok(tensor_measure(&tensors[i], &err));
    }
    qwriter writer = {0};
    assert_ok(qwriter_open(&writer, path, place_tensors(tensors, count), &err));
    for (size_t i = 0; i < count; i++) {
        const matrix_layout *layout = &tensors[i].layout;
        random_state random = {i};
        float scale = layout->encoding.codes == CODES_UNIFORM ? 0.4F / (float)(1 << layout->encoding.bits) : 0.2F;
        if (layout->encoding.codes == CODES_CODEBOOK) scale /= CODEBOOK_REACH;
        if (layout->encoding.codes == CODES_MINIFLOAT) scale /= MINIFLOAT_LARGEST(layout->encoding.bits);
        buffer bytes = {0};
        append_prefix(&bytes, layout, scale, &random);
        for (uint32_t panel = 0; panel < layout->panels; panel++)
            append_panel(&bytes, layout, scale, &random);
        assert_ok(qwriter_put(&writer, tensors[i].offset, bytes.data, bytes.size, &err));
        buffer_free(&bytes);
    }
    uint64_t file_bytes;
    assert_ok(qwriter_commit(&writer, tensors, count, &file_bytes, &err));
    qwriter_free(&writer);
    arena_free(&memory);
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    return file;
}
