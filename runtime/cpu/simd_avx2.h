/* AVX2 with FMA and F16C. See simd.h. */
#pragma once

#define VECTOR_BYTES 32
#define KERNELS avx2_kernels
#define KERNELS_NAME "avx2"

#include "runtime/cpu/simd.h"

#include <immintrin.h>

enum { INTEGER_TILE = 4, FLOAT_TILE = 6 };

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return _mm256_cvtph_ps((__m128i)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE void vi_store_bytes(int8_t *to, vi values) {
    __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
}

ALWAYS_INLINE vu vu_look_up(const uint8_t table[16], vu codes) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
}

/* vpmaddubsw sums pairs of products in 16 bits. Narrow weights leave room to add several such sums before widening
 * them. Whole bytes would saturate even one, so they are centred and their signs moved over to the inputs. */
typedef struct {
    __m256i narrow, wide;
} dot_sum;

ALWAYS_INLINE int dot_bias(uint32_t bits) {
    return bits == 8 ? 128 : 0;
}

ALWAYS_INLINE void dot_add(dot_sum *sum, uint32_t bits, uint32_t quad, vu weights, vi inputs) {
    __m256i centred = (__m256i)(weights ^ 0x80808080);
    __m256i pairs = bits == 8
                        ? _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)inputs, centred))
                        : _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
    uint32_t run = bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1;
    sum->narrow = quad % run ? _mm256_add_epi16(sum->narrow, pairs) : pairs;
    __asm__("" : "+x"(sum->narrow)); /* keeps GCC from regrouping the additions, which spills the products */
    if (quad % run < run - 1) return;
    __m256i widened = _mm256_madd_epi16(sum->narrow, _mm256_set1_epi16(1));
    sum->wide = quad < run ? widened : _mm256_add_epi32(sum->wide, widened);
    __asm__("" : "+x"(sum->wide));
}

ALWAYS_INLINE vi dot_total(dot_sum sum) {
    return (vi)sum.wide;
}
