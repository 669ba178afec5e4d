/* AVX2 with FMA and F16C. See simd.h. */
#pragma once

#define VECTOR_BYTES 32
#define KERNELS avx2_kernels
#define KERNELS_NAME "avx2"

#include "runtime/cpu/simd.h"

#include <immintrin.h>

enum { INTEGER_TILE = 6, FLOAT_TILE = 6 };

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return _mm256_cvtph_ps((__m128i)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE __m256i in_both_halves(const void *bytes) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes));
}

ALWAYS_INLINE void store_quads(int16_t *to, vi first, vi second) {
    enum { ORDER = _MM_SHUFFLE(3, 1, 2, 0) };
    __m256i packed =
        _mm256_packs_epi32(_mm256_shuffle_epi32((__m256i)first, ORDER), _mm256_shuffle_epi32((__m256i)second, ORDER));
    _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(packed, ORDER));
}

ALWAYS_INLINE vi add_products(vi sums, vi a, vi b) {
    sums += (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums)); /* keeps GCC from regrouping the additions, which spills the products */
    return sums;
}

/* Interleaving joins the two bytes of each entry, and takes them from one half of 16 bytes: so the even columns are
 * gathered in the first half, and the odd ones in the second. */
ALWAYS_INLINE quad_pairs look_up(const short_table *table, vu quad) {
    static const uint8_t evens_first[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    __m256i codes = _mm256_shuffle_epi8((__m256i)quad, in_both_halves(evens_first));
    __m256i low = _mm256_shuffle_epi8(in_both_halves(table->low_bytes), codes);
    __m256i high = _mm256_shuffle_epi8(in_both_halves(table->high_bytes), codes);
    return (quad_pairs){{(vi)_mm256_unpacklo_epi8(low, high), (vi)_mm256_unpackhi_epi8(low, high)}};
}
