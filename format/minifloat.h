/* Floats of 6 and 8 bits (e3m2 and e4m3). Inline and free of branches, so that loops vectorize. */
#pragma once

#include "common/half.h"

#include <math.h>

#define MINIFLOAT_MANTISSA_BITS(bits) ((bits) == 8 ? 3 : 2)
#define MINIFLOAT_LEAST_NORMAL(bits) ((bits) == 8 ? 0x1p-6F : 0x1p-2F)

/* The largest level that writers use. */
#define MINIFLOAT_LARGEST(bits) ((bits) == 8 ? 448.0F : 28.0F)

/* With its sign on top and its other bits shifted up, a code is the f16 of its level divided by the unit. */
#define MINIFLOAT_SHIFT(bits) (10 - MINIFLOAT_MANTISSA_BITS(bits))
#define MINIFLOAT_UNIT(bits) (MINIFLOAT_LEAST_NORMAL(bits) * 0x1p14F)

static inline float minifloat_level(uint32_t bits, uint32_t code) {
    uint32_t sign = 1U << (bits - 1);
    return float_of_f16((uint16_t)((code & sign) << (16 - bits) | code % sign << MINIFLOAT_SHIFT(bits))) *
           MINIFLOAT_UNIT(bits);
}

/* The nearest level, ties to even, and its code. Adding a large power of two does the rounding. */
ON_ANY_DEVICE float minifloat_nearest(uint32_t bits, float value, int32_t *code) {
    const uint32_t dropped = 23 - MINIFLOAT_MANTISSA_BITS(bits), least = bits_of_float(MINIFLOAT_LEAST_NORMAL(bits));
    float magnitude = fabsf(value) < MINIFLOAT_LARGEST(bits) ? fabsf(value) : MINIFLOAT_LARGEST(bits);
    uint32_t exponent = bits_of_float(magnitude) & EXPONENT_BITS, binade = exponent > least ? exponent : least;
    float shifter = float_of_bits(binade + (dropped << 23)), sum = magnitude + shifter;
    *code = (int32_t)((((binade - least) >> dropped) + bits_of_float(sum) - bits_of_float(shifter)) |
                      bits_of_float(value) >> 31 << (bits - 1));
    return copysignf(sum - shifter, value);
}
