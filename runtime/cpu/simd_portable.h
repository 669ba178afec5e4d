/* Any x86-64 or AArch64 CPU: SSE2 or NEON, which each of them has. See simd.h. */
#pragma once

#define VECTOR_BYTES 16
#define KERNELS portable_kernels
#define KERNELS_NAME "portable"

#include "common/half.h"
#include "runtime/cpu/simd.h"

#ifdef __x86_64__
#include <emmintrin.h>
#else
#include <arm_neon.h>
#endif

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

ALWAYS_INLINE void store_quads(int16_t *to, vi first, vi second) {
    UNROLLED for (int i = 0; i < LANES; i++) {
        to[i] = (int16_t)first[i / 2 + i % 2 * 2];
        to[LANES + i] = (int16_t)second[i / 2 + i % 2 * 2];
    }
}

/* The one operation that the compiler's own vectors cannot express. */
ALWAYS_INLINE vi add_products(vi sums, vi a, vi b) {
#ifdef __x86_64__
    return sums + (vi)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    int16x8_t first = (int16x8_t)a, second = (int16x8_t)b;
    return sums + (vi)vpaddq_s32(vmull_s16(vget_low_s16(first), vget_low_s16(second)), vmull_high_s16(first, second));
#endif
}

ALWAYS_INLINE quad_pairs look_up(const short_table *table, vu quad) {
    quad_pairs codes = split_bytes(quad);
    shorts even = (shorts)codes.pairs[0], odd = (shorts)codes.pairs[1];
    for (int i = 0; i < 2 * LANES; i++) {
        even[i] = (uint16_t)table->entries[even[i]];
        odd[i] = (uint16_t)table->entries[odd[i]];
    }
    return (quad_pairs){{(vi)even, (vi)odd}};
}
