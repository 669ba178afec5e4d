/* Overrides of the launchers' choices, for timing variants and for reaching every path in tests (docs/cuda.md). */
#pragma once

#include "common/error.h"

#include <stdint.h>

#define TUNING_VARIABLE "QPACK_CUDA_TUNING"

enum {
    MAX_FUSED_STAGES = 8,
    MAX_FUSED_PANELS = 16,
    MAX_STAGES_AHEAD = 32,
    MAX_SLICE_TILES = 1024,
    MAX_ATTENTION_SLICES = 64
};

/* Zero leaves a choice to the back end. */
typedef struct {
    uint32_t stages;      /* the most in the fused kernel's ring */
    uint32_t panels;      /* that one of its blocks multiplies */
    uint32_t ahead;       /* stages beyond the ring that it fetches to the L2 cache while it waits */
    uint32_t early;       /* 1: it admits the next kernel at once, and not after its last request */
    uint32_t slice_tiles; /* the longest context that is not sliced */
    uint32_t slices;      /* into which attention cuts the context */
    uint32_t blas_tokens; /* the shortest batch that goes to cuBLAS */
    uint32_t blas_rows;   /* the most rows unpacked at once for it */
    uint32_t overlap;     /* 1: a kernel may start before the last has ended, which no GPU has yet proved right */
    uint32_t unrecorded;  /* 1: no graphs */
    uint32_t megabytes;   /* the most memory to count as free */
} cuda_tuning;

/* Reads TUNING_VARIABLE, a list such as "panels=8,stages=3". */
bool tuning_from_environment(cuda_tuning *tuning, qerror *err);

static inline uint32_t tuned_or(uint32_t tuned, uint32_t usual) {
    return tuned ? tuned : usual;
}
