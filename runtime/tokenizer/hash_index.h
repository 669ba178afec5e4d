/* A hash index over rows that the caller stores and compares. Adding a row takes constant time, and a search meets
 * the newest rows first. The seed changes from run to run, so that no file can plan collisions. */
#pragma once

#include "runtime/tokenizer/span.h"

#include <stdint.h>

#define NO_ROW UINT32_MAX

typedef struct {
    uint32_t *newest, *older; /* by bucket and by row; both hold a row plus one */
    uint64_t seed;            /* odd */
    unsigned shift;
} hash_index;

void hash_index_init(hash_index *index, size_t rows);
void hash_index_free(hash_index *index);

/* The key of some bytes. Any other 64-bit value is a key as it stands. */
uint64_t hash_index_key(const hash_index *index, span bytes);

static inline size_t hash_index_bucket(const hash_index *index, uint64_t key) {
    return (key * index->seed) >> index->shift;
}

static inline void hash_index_add(hash_index *index, uint64_t key, uint32_t row) {
    uint32_t *newest = &index->newest[hash_index_bucket(index, key)];
    index->older[row] = *newest;
    *newest = row + 1;
}

/* These two walk the rows that may have `key`, and end with NO_ROW. */
static inline uint32_t hash_index_first(const hash_index *index, uint64_t key) {
    return index->newest[hash_index_bucket(index, key)] - 1;
}

static inline uint32_t hash_index_next(const hash_index *index, uint32_t row) {
    return index->older[row] - 1;
}
