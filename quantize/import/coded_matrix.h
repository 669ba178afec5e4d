/* A coded weight in memory, with its codes unpacked and its numbers checked. A cache holds one at a time. */
#pragma once

#include "quantize/import/coded_weight.h"

typedef struct coded_cache coded_cache;

coded_cache *coded_cache_create(void);
void coded_cache_free(coded_cache *cache);

typedef struct {
    coded_weight weight;
    uint8_t *codes, *zeros; /* from unpack_codes() */
    float *scales, *offsets;
    float levels[256];
    uint32_t *column_groups; /* if the weight has a group_index */

    /* If the scales are nested, what they were made from. */
    uint8_t *scale_codes;
    nested_scales nested;
    float *second_scales;
} coded_matrix;

/* Loads the weight unless the cache holds it. Threads may share it, and each releases it unless it got NULL. */
const coded_matrix *coded_matrix_acquire(const coded_weight *weight, qerror *err);
void coded_matrix_release(const coded_matrix *matrix);

/* A value is (level - zero) * scale + offset. A uniform code's level is 2^(bits-1) less than the code. */
typedef struct {
    float scale, offset;
    int32_t zero;
} coded_group;

coded_group coded_group_at(const coded_matrix *matrix, uint32_t row, uint32_t group);

static inline const uint8_t *coded_row(const coded_matrix *matrix, uint32_t row) {
    return matrix->codes + row * unpacked_stride(&matrix->weight.codes);
}

/* A stretch of the bytes of the decoded floats. Safe to call from several threads. */
bool coded_read(const coded_weight *weight, uint64_t first_byte, void *out, size_t bytes, qerror *err);
