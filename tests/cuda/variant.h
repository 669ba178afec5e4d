/* Chooses how the next back end that a test opens will run. */
#pragma once

#include "runtime/cuda/kernels.h"
#include "tests/cuda/standin/machine.h"
#include "tests/support/check.h"

/* Of the stand-in's threads. Any but FORWARD also lets kernels overlap on a chip that can, which the stand-in is only
 * under OVERLAPPING. */
typedef enum { FORWARD, REVERSED, OVERLAPPING } thread_order;

static inline void use_variant(thread_order order, const char *tuning) {
#ifdef CUDA_STANDIN
    standin_reset();
    standin_settings.reversed = order != FORWARD;
    if (order == OVERLAPPING) standin_settings.major = 9;
#endif
    char *all = must_format("%s,%s", order == FORWARD ? "" : "overlap=1", tuning);
    assert_int_equal(setenv(TUNING_VARIABLE, all, 1), 0);
    free(all);
}
