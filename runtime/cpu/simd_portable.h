/* Any CPU: 16-byte vectors, which the compiler maps to SSE2 or NEON. See simd.h. */
#pragma once

#define VECTOR_BYTES 16
#define KERNELS portable_kernels
#define KERNELS_NAME "portable"

#include "common/half.h"
#include "runtime/cpu/simd.h"

enum { INTEGER_TILE = 2, FLOAT_TILE = 3 };

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return vf_select(a > b, a, b);
}

/* As float_of_f16(). */
ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    vi wide = __builtin_convertvector(halves, vi), magnitude = wide & 0x7fff;
    vi normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
    vf value = vf_select(magnitude < 0x400, vf_from_vi(magnitude) * 0x1p-24F, (vf)normal);
    return (vf)((vu)value | (vu)(wide & 0x8000) << 16);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes){f16_of_float(value[0]), f16_of_float(value[1]), f16_of_float(value[2]), f16_of_float(value[3])};
}

ALWAYS_INLINE void vi_store_bytes(int8_t *to, vi values) {
    for (int lane = 0; lane < LANES; lane++)
        to[lane] = (int8_t)values[lane];
}

ALWAYS_INLINE vu vu_look_up(const uint8_t table[16], vu codes) {
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &codes, sizeof bytes);
    UNROLLED for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = table[bytes[i]];
    }
    return vu_load(bytes);
}

typedef vi dot_sum;
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(VECTOR_BYTES)));

ALWAYS_INLINE int dot_bias(uint32_t bits) {
    (void)bits;
    return 0;
}

ALWAYS_INLINE vi add_pairs(shorts products) {
    return ((vi)((vu)products << 16) >> 16) + ((vi)products >> 16);
}

ALWAYS_INLINE void dot_add(dot_sum *sum, uint32_t bits, uint32_t quad, vu weights, vi inputs) {
    shorts even = (shorts)(weights & 0x00ff00ff) * ((shorts)((unsigned_shorts)inputs << 8) >> 8);
    shorts odd = (shorts)((unsigned_shorts)weights >> 8) * ((shorts)inputs >> 8);
    vi products = bits < 8 ? add_pairs(even + odd) : add_pairs(even) + add_pairs(odd);
    *sum = quad ? *sum + products : products;
}

ALWAYS_INLINE vi dot_total(dot_sum sum) {
    return sum;
}
