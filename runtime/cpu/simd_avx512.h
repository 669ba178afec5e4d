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

enum { INTEGER_TILE = 8, FLOAT_TILE = 12 };

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return (vf)_mm512_max_ps((__m512)a, (__m512)b);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return (vf)_mm512_cvtph_ps((__m256i)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE void vi_store_bytes(int8_t *to, vi values) {
    _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8((__m512i)values));
}

ALWAYS_INLINE vu vu_look_up(const uint8_t table[16], vu codes) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)codes);
}

typedef __m512i dot_sum;

ALWAYS_INLINE int dot_bias(uint32_t bits) {
    (void)bits;
    return 0;
}

ALWAYS_INLINE void dot_add(dot_sum *sum, uint32_t bits, uint32_t quad, vu weights, vi inputs) {
    (void)bits;
    *sum = _mm512_dpbusd_epi32(quad ? *sum : _mm512_setzero_si512(), (__m512i)weights, (__m512i)inputs);
}

ALWAYS_INLINE vi dot_total(dot_sum sum) {
    return (vi)sum;
}
