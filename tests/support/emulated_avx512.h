/* Stands in for <immintrin.h>, so that the AVX-512 kernels run on any CPU. SIMDe supplies the intrinsics. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/shuffle.h>

#include "common/half.h"

/* The four conversions that SIMDe 0.7 lacks. */
static inline simde__m512 emulated_cvtph_ps(simde__m256i halves) {
    simde__m512 values;
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = float_of_f16(((half_lanes)halves)[lane]);
    return values;
}

static inline half_lanes emulated_cvtps_ph(simde__m512 values) {
    half_lanes halves;
    for (int lane = 0; lane < LANES; lane++)
        halves[lane] = f16_of_float(values[lane]);
    return halves;
}

static inline vi emulated_cvtepi8_epi32(simde__m128i bytes) {
    typedef int8_t byte_lanes __attribute__((vector_size(LANES)));
    return __builtin_convertvector((byte_lanes)bytes, vi);
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtph_ps(halves) emulated_cvtph_ps(halves)
#define _mm512_cvtps_ph(values, rounding) emulated_cvtps_ph(values)
#define _mm512_cvtepi8_epi32(bytes) emulated_cvtepi8_epi32(bytes)
#define _mm512_cvtepu16_epi32(halves) __builtin_convertvector((half_lanes)(halves), vu)

#undef KERNELS
#undef KERNELS_NAME
#define KERNELS emulated_avx512_kernels
#define KERNELS_NAME "avx512 (emulated)"
