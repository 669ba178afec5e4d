/* format/rotation.h for a whole warp, in which each lane holds COUNT consecutive values from `column` on. */
#pragma once

#include "format/rotation.h"
#include "runtime/cuda/device.cuh"

template <uint32_t COUNT> DEVICE void flip_signs(float (&values)[COUNT], uint32_t column) {
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++)
        if (ROTATION_FLIPS(column + i)) values[i] = -values[i];
}

template <uint32_t COUNT> DEVICE void mix_columns(float (&values)[COUNT], uint32_t column, uint32_t columns) {
#pragma unroll
    for (uint32_t distance = 1; distance < ROTATION_COLUMNS; distance *= 2) {
        float partners[COUNT];
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            partners[i] = distance < COUNT ? values[(i ^ distance) % COUNT]
                                           : __shfl_xor_sync(ALL_LANES, values[i], (int)(distance / COUNT));
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++) {
            if (((column + i) | (2 * distance - 1)) >= columns) continue; /* it lies in a shorter block */
            values[i] = __fmul_rn(partners[i] + ((column + i) & distance ? -values[i] : values[i]), ROTATION_GAIN);
        }
    }
}

template <uint32_t COUNT> DEVICE void rotate_columns(float (&values)[COUNT], uint32_t column, uint32_t columns) {
    flip_signs(values, column);
    mix_columns(values, column, columns);
}

template <uint32_t COUNT> DEVICE void unrotate_columns(float (&values)[COUNT], uint32_t column, uint32_t columns) {
    mix_columns(values, column, columns);
    flip_signs(values, column);
}
