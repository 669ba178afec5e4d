/* Overrides of the launchers' choices, for timing variants and for reaching every path in tests (docs/cuda.md). */
#pragma once

#include "common/error.h"

#include <stdint.h>

#define TUNING_VARIABLE "QPACK_CUDA_TUNING"

enum { MAX_FUSED_WARPS = 16, MAX_FUSED_STAGES = 4, MAX_FUSED_PANELS = 2, MAX_ATTENTION_SLICES = 64 };

/* Zero leaves a choice to the back end. */
typedef struct {
    uint32_t warps;       /* that share a block's columns in the fused kernel */
    uint32_t stages;      /* steps of weights that each of them keeps in flight */
    uint32_t panels;      /* that a block multiplies */
    uint32_t slices;      /* into which attention cuts the context */
    uint32_t blas_tokens; /* the shortest batch that goes to cuBLAS */
    uint32_t blas_rows;   /* the most rows unpacked at once for it */
} cuda_tuning;

/* Reads TUNING_VARIABLE, a list such as "warps=8,stages=3". */
bool tuning_from_environment(cuda_tuning *tuning, qerror *err);

static inline uint32_t tuned_or(uint32_t tuned, uint32_t usual) {
    return tuned ? tuned : usual;
}
