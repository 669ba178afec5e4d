/* AVX-512 with VNNI: a line of weights is one register. See simd.h. */
#pragma once

#define VECTOR_BYTES 64
#define KERNELS avx512_kernels
#define KERNELS_NAME "avx512"

#include "runtime/cpu/simd.h"

/* The tests name an emulation here, to run these kernels on any CPU. */
#ifndef AVX512_INTRINSICS
#define AVX512_INTRINSICS <immintrin.h>
#endif
#include AVX512_INTRINSICS

enum { INTEGER_TILE = 12, FLOAT_TILE = 12 };

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return (vf)_mm512_max_ps((__m512)a, (__m512)b);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return (vf)_mm512_cvtph_ps((__m256i)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE void store_quads(int16_t *to, vi first, vi second) {
    static const uint16_t low_halves[] = {0,  4,  2,  6,  8,  12, 10, 14, 16, 20, 18, 22, 24, 28, 26, 30,
                                          32, 36, 34, 38, 40, 44, 42, 46, 48, 52, 50, 54, 56, 60, 58, 62};
    vf_store(to, (vf)_mm512_permutex2var_epi16((__m512i)first, (__m512i)vu_load(low_halves), (__m512i)second));
}

ALWAYS_INLINE vi add_products(vi sums, vi a, vi b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

ALWAYS_INLINE quad_pairs look_up(const short_table *table, vu quad) {
    quad_pairs codes = split_bytes(quad);
    __m512i entries = (__m512i)vu_load(table); /* its second half is never indexed */
    return (quad_pairs){{(vi)_mm512_permutexvar_epi16((__m512i)codes.pairs[0], entries),
                         (vi)_mm512_permutexvar_epi16((__m512i)codes.pairs[1], entries)}};
}
