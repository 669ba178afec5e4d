#include "runtime/tokenizer/hash_index.h"

#include "common/clock.h"
#include "common/memory.h"
#include "common/random.h"

#include <stdlib.h>
#include <xxhash.h>

void hash_index_init(hash_index *index, size_t rows) {
    unsigned bits = 1;
    while ((size_t)1 << bits < rows)
        bits++;
    random_state random = {(uint64_t)(clock_seconds() * 1e9) ^ (uintptr_t)index};
    *index = (hash_index){
        .newest = must_alloc((size_t)1 << bits, sizeof *index->newest),
        .older = must_alloc(rows, sizeof *index->older),
        .seed = random_next(&random) | 1,
        .shift = 64 - bits,
    };
}

void hash_index_free(hash_index *index) {
    free(index->newest);
    free(index->older);
}

uint64_t hash_index_key(const hash_index *index, span bytes) {
    return XXH3_64bits_withSeed(bytes.data, bytes.size, index->seed);
}
