/* Finding a matrix's panels, groups and scales on the device, and decoding whole values from them. */
#pragma once

#include "runtime/cuda/codecs.cuh"

DEVICE const uint8_t *panel_of(const device_matrix &matrix, uint32_t row) {
    return matrix.data + matrix.layout.prefix_bytes + row / PANEL_ROWS * matrix.layout.panel_bytes;
}

DEVICE const uint8_t *codes_of(const device_matrix &matrix, uint32_t row, uint32_t block) {
    return panel_of(matrix, row) + matrix.layout.scale_bytes + (size_t)block * matrix.layout.block_bytes;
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

/* Of an even row and the next. */
struct scale_pair {
    float scales[2], offsets[2];
};

/* Where such a pair's entries lie among a panel's scales. */
DEVICE uint32_t scale_place(const device_matrix &matrix, uint32_t row, uint32_t group) {
    return group * matrix.layout.group_bytes + row % PANEL_ROWS / 2 * matrix.reading.pair_bytes;
}

/* The offsets get `more_shift` times the scale added. */
DEVICE scale_pair read_scales(const scale_reading &reading, const uint8_t *entries, float more_shift) {
    scale_pair pair;
#pragma unroll
    for (uint32_t r = 0; r < 2; r++) {
        const uint8_t *entry = entries + r * reading.second_word;
        uint32_t word = load<uint32_t>(entry);
        float shift =
            (float)(word >> reading.shift_places[r] & reading.shift_bits) + (reading.lowest_shift + more_shift);
        float offset =
            reading.offset_follows ? load<float>(entry + sizeof word) : __uint_as_float(word & reading.offset_bits);
        pair.scales[r] = __uint_as_float(__byte_perm(word, 0, reading.selectors[r]));
        pair.offsets[r] = fmaf(pair.scales[r], shift, offset);
    }
    return pair;
}

DEVICE scale_pair read_nested_scales(const uint8_t *nested_bytes, const uint8_t *entries,
                                     const float (&second_levels)[2], float more_shift) {
    auto nested = reinterpret_cast<const nested_scales *>(nested_bytes);
    scale_pair pair;
#pragma unroll
    for (uint32_t r = 0; r < 2; r++) {
        pair.scales[r] = unfused_multiply_add(nested->map[entries[r]], second_levels[r], nested->mean);
        pair.offsets[r] = pair.scales[r] * more_shift;
    }
    return pair;
}

DEVICE scale_pair stored_scales(const device_matrix &matrix, uint32_t row, uint32_t group) {
    const matrix_layout &layout = matrix.layout;
    const uint8_t *entries = panel_of(matrix, row) + scale_place(matrix, row, group);
    if (layout.encoding.scales == SCALES_NONE) return {{1, 1}, {0, 0}};
    if (layout.encoding.scales != SCALES_NESTED) return read_scales(matrix.reading, entries, 0);
    const uint8_t *nested = matrix.data + layout.nested_offset;
    auto runs = reinterpret_cast<const float *>(nested + sizeof(nested_scales));
    return read_nested_scales(nested, entries,
                              {runs[nested_run(layout, row, group)], runs[nested_run(layout, row + 1, group)]}, 0);
}

struct octet_values {
    float rows[2][OCTET_COLUMNS];
};

/* What is stored of an even row and the next, in the octet that starts at `column`; zeros past the last column. */
DEVICE octet_values decode_octets(const device_matrix &matrix, uint32_t row, uint32_t column) {
    const matrix_layout &layout = matrix.layout;
    uint32_t block = column / BLOCK_COLUMNS;
    const uint8_t *codes = codes_of(matrix, row, block);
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
