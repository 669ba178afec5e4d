/* The two ways in which floats become operands of tensor cores: as one f16, or as two bf16 terms. */
#pragma once

#include "common/half.h"
#include "runtime/cuda/device.cuh"

constexpr uint32_t OCTET_COLUMNS = 8;
constexpr uint32_t BF16_ONES = 0x3f803f80;

struct octet {
    float values[OCTET_COLUMNS];
};

DEVICE float largest_of(const float (&values)[OCTET_COLUMNS], float largest) {
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

DEVICE float sum_of_squares(const octet &x) {
    float sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
        sum = fmaf(x.values[i], x.values[i], sum);
    return sum;
}

/* The power of two that values are divided by on their way to f16: it brings the largest magnitude to between 2^14 and
 * 2^15, unless that is so small that the factor itself would not be a normal float. */
DEVICE float f16_factor(float largest) {
    return fmaxf(__uint_as_float(__float_as_uint(largest) & EXPONENT_BITS) * 0x1p-14F, 0x1p-126F);
}

DEVICE uint32_t low_halves(uint32_t first, uint32_t second) {
    return __byte_perm(first, second, 0x5410);
}

DEVICE uint32_t high_halves(uint32_t first, uint32_t second) {
    return __byte_perm(first, second, 0x7632);
}

DEVICE float2 floats_of_bf16_pair(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

/* Two values, each the sum of two terms. In bf16 that is 17 significant bits, with all of a float's range. */
struct term_pairs {
    uint32_t high, low;
};

DEVICE term_pairs split(float first, float second) {
    uint32_t high = bf16_pair(first, second);
    float2 taken = floats_of_bf16_pair(high);
    return {high, bf16_pair(first - taken.x, second - taken.y)};
}

/* Word `index` of an octet of 16-bit floats. */
DEVICE uint32_t pair_in(const uint4 &pairs, uint32_t index) {
    return index == 0 ? pairs.x : index == 1 ? pairs.y : index == 2 ? pairs.z : pairs.w;
}
