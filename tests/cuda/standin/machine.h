/* The machine that the stand-in pretends to be, which tests may change between calls, and what it has seen. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int driver_version; /* 0 for no driver */
    int devices, major, minor, multiprocessors;
    size_t shared_bytes, memory_bytes;
    bool has_cublas;
    bool reversed;       /* blocks, warps and lanes run from the last to the first */
    long calls_to_crash; /* if positive, the device fails for good in the call that counts this down to zero */
} standin_machine;

typedef struct {
    bool crashed;
    size_t launches, products, byte_products, replays;
    size_t resources; /* allocations, streams, graphs and handles not yet released */
} standin_record;

extern standin_machine standin_settings;
extern standin_record standin_seen;

/* Back to a small, working sm_86, the target with the least shared memory. Resources stay counted. */
void standin_reset(void);

#ifdef __cplusplus
}
#endif
