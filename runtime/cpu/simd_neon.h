/* NEON, which every AArch64 CPU has. It is compiled twice: with the dot products of Armv8.2, and without. See simd.h.
 */
#pragma once

#define VECTOR_BYTES 16
#ifdef __ARM_FEATURE_DOTPROD
#define KERNELS neon_dot_kernels
#define KERNELS_NAME "neon-dot"
#else
#define KERNELS portable_kernels
#define KERNELS_NAME "portable"
#endif

#include "runtime/cpu/simd.h"

#include <arm_neon.h>

enum { TILE_TERMS = 3, TILE_PANELS = 1, FLOAT_TILE = 5, BYTE_BIAS = 128, SHORT_SUMS = 0 };

ALWAYS_INLINE vi in_register(vi value) {
    return value;
}

ALWAYS_INLINE vf vf_max(vf a, vf b) {
    return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
}

ALWAYS_INLINE vf vf_fma(vf a, vf b, vf sum) {
    return (vf)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}

ALWAYS_INLINE vf vf_from_f16(half_lanes halves) {
    return (vf)vcvt_f32_f16((float16x4_t)halves);
}

ALWAYS_INLINE half_lanes vf_to_f16(vf value) {
    return (half_lanes)vcvt_f16_f32((float32x4_t)value);
}

ALWAYS_INLINE vu load_halves(const void *from) {
    return (vu)vmovl_u16((uint16x4_t)halves_load(from));
}

ALWAYS_INLINE vi load_bytes(const int8_t *from) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)vi_all_words(from)))));
}

ALWAYS_INLINE void store_bytes(int8_t *to, vi first, vi second) {
    vst1_s8(to, vmovn_s16(vuzp1q_s16((int16x8_t)first, (int16x8_t)second)));
}

ALWAYS_INLINE vu look_up(vu table, vu codes) {
    return (vu)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

ALWAYS_INLINE vu pick_bytes(vu tops, vu where_set, vu elsewhere) {
    return (vu)vbslq_u8(vcltzq_s8((int8x16_t)tops), (uint8x16_t)where_set, (uint8x16_t)elsewhere);
}

ALWAYS_INLINE vi add_products(vi sums, vu weights, vi codes) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)codes;
#ifdef __ARM_FEATURE_DOTPROD
    return (vi)vdotq_s32((int32x4_t)sums, a, b);
#else
    return (vi)vpadalq_s16((int32x4_t)sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

ALWAYS_INLINE vi times_factor(vi sums, vi factors) {
    return (vi)((vu)sums * (vu)factors);
}

ALWAYS_INLINE void multiply_bytes(vu magnitudes, vu factors, vi out[2]) {
    int8x16_t a = (int8x16_t)magnitudes, b = (int8x16_t)factors;
    int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    out[0] = (vi)vuzp1q_s16(low, high);
    out[1] = (vi)vuzp2q_s16(low, high);
}

ALWAYS_INLINE vi add_short_products(vi sums, vi weights, vi codes) {
    int16x8_t a = (int16x8_t)weights, b = (int16x8_t)codes;
    return sums + (vi)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
