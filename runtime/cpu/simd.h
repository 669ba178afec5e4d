/* Vectors of VECTOR_BYTES, and what the compiler can do with them on any instruction set.
 *
 * A simd_<isa>.h defines VECTOR_BYTES, includes this, and adds the rest:
 *   KERNELS, KERNELS_NAME              the table's symbol and its name
 *   TILE_TERMS, TILE_PANELS            how many of each have their integer sums in the registers together
 *   FLOAT_TILE                         the tokens whose float sums fit there
 *   in_register                        stops the compiler from regrouping a chain of sums, which spills the products
 *   vf_max, vf_fma                     the second is fused either always or never
 *   vf_from_f16, vf_to_f16
 *   load_halves                        16 bits to each lane
 *   load_bytes, store_bytes            signed bytes to a vector, and two vectors to bytes
 *   look_up                            replaces each byte, which is below 16, by a table's
 *   pick_bytes                         each byte from the second argument if the first's top bit is set, else the third
 *   add_products                       adds to each lane its four weights times its four signed codes
 *   times_factor                       a lane's sum times its chain's factor, in 32 bits
 *   multiply_bytes                     bytes below 128 times signed ones, to a vector of even and one of odd products
 *   add_short_products                 adds to each lane the two products of its signed halves
 *   BYTE_BIAS                          0 if weights are unsigned; 128, by which they are lowered, if they are signed
 *   SHORT_SUMS                         true if a lane holds two sums of 16 bits, each of two of the four products
 */
#pragma once

#include "common/half.h"
#include "common/vectorize.h"

#include <stdint.h>
#include <string.h>

enum { LANES = VECTOR_BYTES / 4 };

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t half_lanes __attribute__((vector_size(2 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t signed_shorts __attribute__((vector_size(VECTOR_BYTES)));

ALWAYS_INLINE vf vf_load(const void *from) {
    vf value;
    memcpy(&value, from, sizeof value);
    return value;
}

ALWAYS_INLINE vu vu_load(const void *from) {
    return (vu)vf_load(from);
}

ALWAYS_INLINE half_lanes halves_load(const void *from) {
    half_lanes value;
    memcpy(&value, from, sizeof value);
    return value;
}

ALWAYS_INLINE void vf_store(void *to, vf value) {
    memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE vf vf_all(float value) {
    return value - (vf){0};
}

/* Four bytes, in every lane. */
ALWAYS_INLINE vi vi_all_words(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word - (vi){0};
}

ALWAYS_INLINE vf vf_from_vi(vi value) {
    return __builtin_convertvector(value, vf);
}

ALWAYS_INLINE vf vf_select(vi mask, vf where_set, vf elsewhere) {
    return (vf)((mask & (vi)where_set) | (~mask & (vi)elsewhere));
}

ALWAYS_INLINE vf vf_abs(vf value) {
    return (vf)((vu)value & 0x7fffffff);
}

ALWAYS_INLINE vf vf_round(vf value) {
    return value + ROUNDING_SHIFTER - ROUNDING_SHIFTER;
}

ALWAYS_INLINE vi vi_round(vf value) {
    return (vi)((vu)(value + ROUNDING_SHIFTER) - (vu)vf_all(ROUNDING_SHIFTER));
}

/* Lane i gets lane i ^ distance. GCC makes one shuffle of an array, but not of assignments to a vector's lanes. */
ALWAYS_INLINE vf vf_swap(vf value, int distance) {
    float swapped[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        swapped[lane] = value[lane ^ distance];
    }
    return vf_load(swapped);
}

ALWAYS_INLINE float vf_sum(vf value) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) {
        value += vf_swap(value, distance);
    }
    return value[0];
}

/* e^x for x up to 80, to about 2e-7, and exactly 0 below -80. NaN passes. */
ALWAYS_INLINE vf vf_exp_of_low(vf x) {
    vi vanishes = x < -80;
    vi exponent = vi_round(x * 1.44269504F);
    vf whole = vf_from_vi(exponent), rest = x - whole * 0.693359375F + whole * 2.12194440e-4F; /* ln 2, in two parts */
    vf series = vf_all(1.0F / 720);
    static const float taylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    UNROLLED for (size_t i = 0; i < sizeof taylor / sizeof *taylor; i++) {
        series = series * rest + taylor[i];
    }
    return (vf)(~vanishes & (vi)(series * (vf)(((vu)exponent + 127) << 23)));
}

ALWAYS_INLINE vf vf_exp(vf x) {
    return vf_exp_of_low(vf_select(x > 80, vf_all(80), x));
}
