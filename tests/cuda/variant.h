/* Chooses how the next back end that a test opens will run. */
#pragma once

#include "runtime/cuda/kernels.h"
#include "tests/cuda/standin/machine.h"
#include "tests/support/check.h"

/* Of the stand-in's threads; a GPU has no such choice. OVERLAPPING is REVERSED on a chip whose kernels start early. */
typedef enum { FORWARD, REVERSED, OVERLAPPING } thread_order;

static inline void use_variant([[maybe_unused]] thread_order order, const char *tuning) {
#ifdef CUDA_STANDIN
    standin_reset();
    standin_settings.reversed = order != FORWARD;
    if (order == OVERLAPPING) standin_settings.major = 9;
#endif
    assert_int_equal(setenv(TUNING_VARIABLE, tuning, 1), 0);
}
