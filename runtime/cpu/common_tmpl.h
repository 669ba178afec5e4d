/* What the kernel templates share. */
#pragma once

#include SIMD_HEADER

#include "runtime/cpu/kernels.h"

enum {
    STRIPS = PANEL_ROWS / LANES, /* the vectors of a line */
    PREFETCH_BYTES = 6144,       /* ahead of the weights being read: hardware prefetch stops at each page */
    NARROW_BITS = SHORT_SUMS ? 6 : 8,
};

/* The quads whose products are summed before a factor applies. */
ALWAYS_INLINE uint32_t chain_quads(term_form form) {
    return form == FOR_WIDE_WEIGHTS ? BLOCK_QUADS / 2 : BLOCK_QUADS;
}

/* Runs `call` with `name` declared as a constant equal to `value`, which lies in 1 to `most`. Each value gets its own
 * copy of an inlined function, in which the loops over it unroll and its arrays become registers. */
#define WITH_CONSTANT(name, value, most, call) \
    UNROLLED for (uint32_t(name) = 1; (name) <= (most); (name)++) { \
        if ((name) == (value)) (call); \
    }

/* The same for a truth value. */
#define WITH_FLAG(name, value, call) \
    UNROLLED for (int(name) = 0; (name) <= 1; (name)++) { \
        if ((name) == (value)) (call); \
    }

ALWAYS_INLINE float vf_largest(vf value) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) {
        value = vf_max(value, vf_swap(value, distance));
    }
    return value[0];
}

/* Into the second cache, for what comes from memory. A prefetch never faults, so the range may run past the mapping. */
ALWAYS_INLINE void prefetch_range(const uint8_t *start, size_t bytes) {
    UNROLLED for (size_t at = 0; at < bytes; at += LINE_BYTES) {
        __builtin_prefetch(start + at, 0, 2);
    }
}
