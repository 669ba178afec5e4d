/* A seeded generator (SplitMix64) that gives the same numbers on every machine. Any state is a valid seed. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t state;
} random_state;

static inline uint64_t random_next(random_state *random) {
    uint64_t z = random->state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* In [0, 1). */
static inline double random_unit(random_state *random) {
    return (double)(random_next(random) >> 11) * 0x1p-53;
}

static inline uint32_t random_below(random_state *random, uint32_t limit) {
    return (uint32_t)((random_next(random) >> 32) * limit >> 32);
}
