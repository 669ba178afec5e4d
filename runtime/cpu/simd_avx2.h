/* AVX2 with FMA and F16C. See simd.h. */
#pragma once

#define VECTOR_BYTES 32
#define KERNELS avx2_kernels
#define KERNELS_NAME "avx2"

#include "runtime/cpu/simd.h"

#include <immintrin.h>

enum { TILE_TERMS = 4, TILE_PANELS = 1, FLOAT_TILE = 6, BYTE_BIAS = 0, SHORT_SUMS = 1 };

ALWAYS_INLINE vi in_register(vi value) {
    __asm__("" : "+x"(value));
    return value;
}

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE vf vf_fma(vf a, vf b, vf sum) {
    return _mm256_fmadd_ps(a, b, sum);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return _mm256_cvtph_ps((__m128i)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE vu load_halves(const void *from) {
    return (vu)_mm256_cvtepu16_epi32((__m128i)halves_load(from));
}

ALWAYS_INLINE vi load_bytes(const int8_t *from) {
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
}

ALWAYS_INLINE void store_bytes(int8_t *to, vi first, vi second) {
    __m256i halves = _mm256_packs_epi32((__m256i)first, (__m256i)second);
    __m256i in_order = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(halves, halves), (__m256i)(vi){0, 4, 1, 5});
    _mm_storeu_si128((void *)to, _mm256_castsi256_si128(in_order));
}

ALWAYS_INLINE vu look_up(vu table, vu codes) {
    return (vu)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

ALWAYS_INLINE vu pick_bytes(vu tops, vu where_set, vu elsewhere) {
    return (vu)_mm256_blendv_epi8((__m256i)elsewhere, (__m256i)where_set, (__m256i)tops);
}

ALWAYS_INLINE vi add_products(vi sums, vu weights, vi codes) {
    return (vi)((shorts)sums + (shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)codes));
}

ALWAYS_INLINE vi times_factor(vi sums, vi factors) {
    return (vi)_mm256_madd_epi16((__m256i)sums, (__m256i)factors);
}

ALWAYS_INLINE void multiply_bytes(vu magnitudes, vu factors, vi out[2]) {
    out[0] = (vi)_mm256_maddubs_epi16((__m256i)magnitudes, (__m256i)(factors & 0x00ff00ff));
    out[1] = (vi)_mm256_maddubs_epi16((__m256i)magnitudes, (__m256i)(factors & 0xff00ff00));
}

ALWAYS_INLINE vi add_short_products(vi sums, vi weights, vi codes) {
    return sums + times_factor(weights, codes);
}
