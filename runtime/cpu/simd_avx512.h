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

enum { TILE_TERMS = 6, TILE_PANELS = 2, FLOAT_TILE = 12, BYTE_BIAS = 0, SHORT_SUMS = 0 };

ALWAYS_INLINE vi in_register(vi value) {
    return value;
}

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return (vf)_mm512_max_ps((__m512)a, (__m512)b);
}

ALWAYS_INLINE vf vf_fma(vf a, vf b, vf sum) {
    return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return (vf)_mm512_cvtph_ps((__m256i)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE vu load_halves(const void *from) {
    return (vu)_mm512_cvtepu16_epi32((__m256i)halves_load(from));
}

ALWAYS_INLINE vi load_bytes(const int8_t *from) {
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}

ALWAYS_INLINE void store_bytes(int8_t *to, vi first, vi second) {
    _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8((__m512i)first));
    _mm_storeu_si128((void *)(to + LANES), _mm512_cvtsepi32_epi8((__m512i)second));
}

ALWAYS_INLINE vu look_up(vu table, vu codes) {
    return (vu)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

ALWAYS_INLINE vu pick_bytes(vu tops, vu where_set, vu elsewhere) {
    return (vu)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)tops), (__m512i)elsewhere, (__m512i)where_set);
}

ALWAYS_INLINE vi add_products(vi sums, vu weights, vi codes) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)codes);
}

ALWAYS_INLINE vi times_factor(vi sums, vi factors) {
    return (vi)((vu)sums * (vu)factors);
}

ALWAYS_INLINE void multiply_bytes(vu magnitudes, vu factors, vi out[2]) {
    out[0] = (vi)_mm512_maddubs_epi16((__m512i)magnitudes, (__m512i)(factors & 0x00ff00ff));
    out[1] = (vi)_mm512_maddubs_epi16((__m512i)magnitudes, (__m512i)(factors & 0xff00ff00));
}

ALWAYS_INLINE vi add_short_products(vi sums, vi weights, vi codes) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)codes);
}
