/* Finding a matrix's panels, groups and scales on the device, and decoding whole values from them. */
#pragma once

#include "runtime/cuda/codecs.cuh"

DEVICE const uint8_t *panel_of(const device_matrix &matrix, uint32_t row) {
    return matrix.data + matrix.layout.prefix_bytes + row / PANEL_ROWS * matrix.layout.panel_bytes;
}

DEVICE uint32_t group_of(const device_matrix &matrix, uint32_t block) {
    return (uint32_t)(block * matrix.group_reciprocal >> GROUP_RECIPROCAL_BITS);
}

/* Rounds twice, as format/decode.c does. */
DEVICE float unfused_multiply_add(float a, float b, float c) {
    return __fadd_rn(__fmul_rn(a, b), c);
}

/* Which second-level scale serves a group of a row. The rows that pad a panel have none of their own. */
DEVICE uint32_t nested_run(const matrix_layout &layout, uint32_t row, uint32_t group) {
    return (uint32_t)(((uint64_t)min(row, layout.rows - 1) * layout.groups + group) / NESTED_RUN);
}

/* A matrix's nested_scales, or a copy that leaves out some second-level scales before those in use. */
struct nested_view {
    const uint8_t *bytes;
    uint32_t skipped_runs;
};

DEVICE float nested_scale(const matrix_layout &layout, nested_view view, uint8_t code, uint32_t row, uint32_t group) {
    auto nested = reinterpret_cast<const nested_scales *>(view.bytes);
    float second_level = reinterpret_cast<const float *>(nested + 1)[nested_run(layout, row, group) - view.skipped_runs];
    return unfused_multiply_add(nested->map[code], second_level, nested->mean);
}

struct scale_pair {
    float scales[2], offsets[2];
};

/* Of an even row of the matrix and the next. `stored` is the group's part of their panel, or a copy of it. */
DEVICE scale_pair scales_of(const matrix_layout &layout, const uint8_t *stored, nested_view nested, uint32_t row,
                            uint32_t group) {
    scale_kind kind = layout.encoding.scales;
    uint32_t at = row % PANEL_ROWS;
    if (kind == SCALES_BF16_OFFSET) {
        uint2 words = load<uint2>(stored + at * sizeof(uint32_t));
        float2 first = floats_of_bf16_pair(words.x), second = floats_of_bf16_pair(words.y);
        return {{first.x, second.x}, {first.y, second.y}};
    }
    if (kind == SCALES_BF16_SHIFT) {
        int32_t entries = load<int32_t>(stored + at * sizeof(uint16_t));
        float2 pair = floats_of_bf16_pair((uint32_t)entries);
        return {{pair.x, pair.y}, {pair.x * (float)SHIFT_OF(entries), pair.y * (float)SHIFT_OF(entries >> 16)}};
    }
    float2 scales = {1, 1};
    if (kind == SCALES_BF16)
        scales = floats_of_bf16_pair(load<uint32_t>(stored + at * sizeof(uint16_t)));
    else if (kind == SCALES_F32)
        scales = load<float2>(stored + at * sizeof(float));
    else if (kind == SCALES_NESTED)
        scales = {nested_scale(layout, nested, stored[at], row, group), nested_scale(layout, nested, stored[at + 1], row + 1, group)};
    return {{scales.x, scales.y}, {0, 0}};
}

DEVICE scale_pair stored_scales(const device_matrix &matrix, uint32_t row, uint32_t group) {
    const matrix_layout &layout = matrix.layout;
    return scales_of(layout, panel_of(matrix, row) + group * layout.group_bytes, {matrix.data + layout.nested_offset, 0},
                     row, group);
}

struct octet_values {
    float rows[2][OCTET_COLUMNS];
};

/* What is stored of an even row and the next, in the octet that starts at `column`; zeros past the last column. */
DEVICE octet_values decode_octets(const device_matrix &matrix, uint32_t row, uint32_t column) {
    const matrix_layout &layout = matrix.layout;
    uint32_t block = column / BLOCK_COLUMNS;
    const uint8_t *codes = panel_of(matrix, row) + layout.scale_bytes + (size_t)block * layout.block_bytes;
    scale_pair scaling = stored_scales(matrix, row, group_of(matrix, block));

    octet_values values;
    auto decode = [&](auto codec) {
        auto octets = codec.fetch(codes, {row % PANEL_ROWS, column / OCTET_COLUMNS % BLOCK_OCTETS});
#pragma unroll
        for (uint32_t i = 0; i < OCTET_COLUMNS; i++) {
            values.rows[0][i] = codec.level(octets.rows[0], i, layout.codebook);
            values.rows[1][i] = codec.level(octets.rows[1], i, layout.codebook);
        }
    };
    if (layout.encoding.scales == SCALES_NONE)
        with_float_codec(layout.encoding, decode);
    else
        with_integer_codec(layout.encoding, decode);
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++) {
        for (uint32_t r = 0; r < 2; r++) {
            float value = unfused_multiply_add(values.rows[r][i], scaling.scales[r], scaling.offsets[r]);
            values.rows[r][i] = column + i < layout.columns ? value : 0;
        }
    }
    return values;
}
