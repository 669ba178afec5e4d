/* Floats by their bits. Narrowing rounds to nearest, ties to even. Free of branches, so that loops vectorize. */
#pragma once

#include <stdint.h>
#include <string.h>

/* For a function that kernels on a GPU call too. */
#ifdef __CUDACC__
#define ON_ANY_DEVICE __host__ __device__ static inline
#else
#define ON_ANY_DEVICE static inline
#endif

ON_ANY_DEVICE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ON_ANY_DEVICE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* An element of an array of 16 or of 32 bits, at any alignment. */
static inline uint16_t half_at(const void *halves, size_t index) {
    uint16_t half;
    memcpy(&half, (const char *)halves + index * sizeof half, sizeof half);
    return half;
}

static inline uint32_t word_at(const void *words, size_t index) {
    uint32_t word;
    memcpy(&word, (const char *)words + index * sizeof word, sizeof word);
    return word;
}

/* Adding this to a float below 2^22 rounds it to a whole number, ties to even, which then stands in the sum's low bits.
 */
#define ROUNDING_SHIFTER 0x1.8p23F

#define EXPONENT_BITS 0x7f800000U /* of a float */

/* NaN if any value is. */
float largest_magnitude(const float *values, size_t count);

static inline float float_of_bf16(uint16_t half) {
    return float_of_bits((uint32_t)half << 16);
}

/* For any value but NaN. */
static inline uint16_t bf16_of_float(float value) {
    uint32_t bits = bits_of_float(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float float_of_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffU;
    uint32_t rebias = magnitude >= 0x7c00 ? 224U << 23 : 112U << 23;
    uint32_t subnormal = bits_of_float((float)(int32_t)magnitude * 0x1p-24F);
    uint32_t bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
    return float_of_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

/* Values beyond 65504 become infinite. */
static inline uint16_t f16_of_float(float value) {
    uint32_t bits = bits_of_float(value), magnitude = bits & 0x7fffffff;
    /* Floats just above 0.5 are 2^-24 apart, as f16's subnormals are: the addition does the rounding. */
    uint32_t subnormal = bits_of_float(float_of_bits(magnitude) + 0.5F) - bits_of_float(0.5F);
    uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    uint32_t half = magnitude < 113U << 23 ? subnormal : magnitude < 143U << 23 ? normal : beyond;
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}
