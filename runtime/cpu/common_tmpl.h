/* What the kernel templates share. */
#pragma once

#include SIMD_HEADER

#include "common/memory.h"
#include "runtime/cpu/kernels.h"

enum {
    STRIPS = PANEL_ROWS / LANES, /* the vectors of a line */
    PREFETCH_BYTES = 3072,       /* ahead of the weights being read: hardware prefetch stops at each page */
};

/* Runs `call` with `name` declared as a constant equal to `value`, which lies in 1 to `most`. Each value gets its own
 * copy of an inlined function, in which the loops over it unroll and its arrays become registers. */
#define WITH_CONSTANT(name, value, most, call) \
    UNROLLED for (uint32_t(name) = 1; (name) <= (most); (name)++) { \
        if ((name) == (value)) (call); \
    }

ALWAYS_INLINE float vf_largest(vf value) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) {
        value = vf_max(value, vf_swap(value, distance));
    }
    return value[0];
}

/* A prefetch never faults, so the range may run past what is mapped. */
ALWAYS_INLINE void prefetch_range(const uint8_t *start, size_t bytes) {
    UNROLLED for (size_t at = 0; at < bytes; at += LINE_BYTES) {
        __builtin_prefetch(start + at);
    }
}
