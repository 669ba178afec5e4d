/* SSE2, which every x86-64 CPU has. See simd.h. */
#pragma once

#define VECTOR_BYTES 16
#define KERNELS portable_kernels
#define KERNELS_NAME "portable"

#include "runtime/cpu/simd.h"

#include <emmintrin.h>

enum { TILE_TERMS = 3, TILE_PANELS = 1, FLOAT_TILE = 3, BYTE_BIAS = 0, SHORT_SUMS = 1 };

ALWAYS_INLINE vi in_register(vi value) {
    __asm__("" : "+x"(value));
    return value;
}

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return _mm_max_ps(a, b);
}

ALWAYS_INLINE vf vf_fma(vf a, vf b, vf sum) {
    return a * b + sum;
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

ALWAYS_INLINE vu load_halves(const void *from) {
    return (vu)_mm_unpacklo_epi16(_mm_loadl_epi64(from), _mm_setzero_si128());
}

ALWAYS_INLINE vi load_bytes(const int8_t *from) {
    __m128i bytes = _mm_loadu_si32(from), doubled = _mm_unpacklo_epi8(bytes, bytes);
    return (vi)_mm_unpacklo_epi16(doubled, doubled) >> 24;
}

ALWAYS_INLINE void store_bytes(int8_t *to, vi first, vi second) {
    __m128i halves = _mm_packs_epi32((__m128i)first, (__m128i)second);
    _mm_storel_epi64((void *)to, _mm_packs_epi16(halves, halves));
}

/* A copy in each unrolled turn would take minutes to compile. */
__attribute__((noinline)) static vu look_up(vu table, vu codes) {
    typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES)));
    bytes found = (bytes)codes;
    UNROLLED for (int i = 0; i < VECTOR_BYTES; i++) {
        found[i] = ((bytes)table)[found[i]];
    }
    return (vu)found;
}

ALWAYS_INLINE vu pick_bytes(vu tops, vu where_set, vu elsewhere) {
    return (vu)vf_select((vi)_mm_cmplt_epi8((__m128i)tops, _mm_setzero_si128()), (vf)where_set, (vf)elsewhere);
}

ALWAYS_INLINE vi add_products(vi sums, vu weights, vi codes) {
    shorts even = (shorts)_mm_srai_epi16(_mm_slli_epi16((__m128i)codes, 8), 8);
    shorts odd = (shorts)_mm_srai_epi16((__m128i)codes, 8);
    return (vi)((shorts)sums + ((shorts)weights & 0xff) * even + ((shorts)weights >> 8) * odd);
}

ALWAYS_INLINE vi times_factor(vi sums, vi factors) {
    return (vi)_mm_madd_epi16((__m128i)sums, (__m128i)factors);
}

ALWAYS_INLINE void multiply_bytes(vu magnitudes, vu factors, vi out[2]) {
    out[0] = add_products((vi){0}, magnitudes & 0x00ff00ff, (vi)factors);
    out[1] = add_products((vi){0}, magnitudes & 0xff00ff00, (vi)factors);
}

ALWAYS_INLINE vi add_short_products(vi sums, vi weights, vi codes) {
    return sums + times_factor(weights, codes);
}
