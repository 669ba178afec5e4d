#include "common/name_index.h"

#include "common/memory.h"

#include <stdlib.h>
#include <string.h>

static int compare_items(const void *a, const void *b) {
    const char **first = *(const char **const *)a, **second = *(const char **const *)b;
    int order = strcmp(*first, *second);
    return order ? order : (first > second) - (first < second);
}

const char *name_index_build(name_index *index, void *items, size_t count, size_t item_bytes) {
    *index = (name_index){must_alloc(count, sizeof *index->sorted), count};
    for (size_t i = 0; i < count; i++)
        index->sorted[i] = (void *)((char *)items + i * item_bytes);
    qsort(index->sorted, count, sizeof *index->sorted, compare_items);
    for (size_t i = 1; i < count; i++)
        if (strcmp(*index->sorted[i - 1], *index->sorted[i]) == 0) return *index->sorted[i];
    return NULL;
}

void *name_index_find(const name_index *index, const char *name) {
    size_t low = 0; /* ends just past the last item that is not after `name` */
    for (size_t high = index->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(*index->sorted[middle], name) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low && strcmp(*index->sorted[low - 1], name) == 0 ? index->sorted[low - 1] : NULL;
}

void name_index_free(name_index *index) {
    free(index->sorted);
    *index = (name_index){0};
}
