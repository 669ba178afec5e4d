#include "common/name_index.h"

#include "common/memory.h"

#include <stdlib.h>
#include <string.h>

static int compare_items(const void *a, const void *b) {
    return strcmp(**(const char **const *)a, **(const char **const *)b);
}

const char *name_index_build(name_index *index, void *items, size_t count, size_t item_bytes) {
    *index = (name_index){must_alloc(count, sizeof *index->sorted), count};
    for (size_t i = 0; i < count; i++)
        index->sorted[i] = (void *)((char *)items + i * item_bytes);
    qsort(index->sorted, count, sizeof *index->sorted, compare_items);
    for (size_t i = 1; i < count; i++)
        if (compare_items(&index->sorted[i - 1], &index->sorted[i]) == 0) return *index->sorted[i];
    return NULL;
}

void *name_index_find(const name_index *index, const char *name) {
    if (!index->count) return NULL;
    const char **wanted = &name;
    const char ***found = bsearch(&wanted, index->sorted, index->count, sizeof *index->sorted, compare_items);
    return found ? *found : NULL;
}

void name_index_free(name_index *index) {
    free(index->sorted);
    *index = (name_index){0};
}
