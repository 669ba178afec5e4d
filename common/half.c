#include "common/half.h"

#include "common/vectorize.h"

/* Without their signs, floats are ordered as their bits are, and NaN comes last. */
VECTORIZED static int32_t largest_bits(const float *values, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t bits = (int32_t)(bits_of_float(values[i]) & 0x7fffffff);
        largest = bits > largest ? bits : largest;
    }
    return largest;
}

float largest_magnitude(const float *values, size_t count) {
    return float_of_bits((uint32_t)largest_bits(values, count));
}
