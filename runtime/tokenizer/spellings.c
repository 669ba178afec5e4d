#include "runtime/tokenizer/spellings.h"

#include <stdlib.h>

void spelling_set_add(spelling_set *set, span text, const added_row *token) {
    if (text.size == 0) return;
    const char *copy = memcpy(arena_alloc(&set->pool, text.size, 1), text.data, text.size);
    set->items = must_reserve(set->items, &set->capacity, set->count + 1, sizeof *set->items);
    set->items[set->count++] = (spelling){{copy, text.size}, token};
    set->starts_with[(uint8_t)copy[0]] = true;
}

static int compare_spellings(const void *first, const void *second) {
    const spelling *a = first, *b = second;
    int order = memcmp(a->text.data, b->text.data, MIN_OF(a->text.size, b->text.size));
    if (order) return order;
    if (a->text.size != b->text.size) return a->text.size < b->text.size ? -1 : 1;
    return (a->token > b->token) - (a->token < b->token);
}

void spelling_set_sort(spelling_set *set) {
    if (set->count) qsort(set->items, set->count, sizeof *set->items, compare_spellings);
}

void spelling_set_free(spelling_set *set) {
    arena_free(&set->pool);
    free(set->items);
}

/* Of the items from `low` to `high`, which share `depth` bytes: the first whose next byte is at least `byte`. */
static size_t lower_bound(const spelling *items, size_t low, size_t high, size_t depth, unsigned byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        span text = items[middle].text;
        if (text.size == depth || (uint8_t)text.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Walks the sorted items as a trie, narrowing the range by one byte at a time. */
static const spelling *longest_prefix(const spelling_set *set, span text) {
    const spelling *longest = NULL;
    size_t low = 0, high = set->count;
    for (size_t depth = 0; depth < text.size && low < high; depth++) {
        unsigned byte = (uint8_t)text.data[depth];
        low = lower_bound(set->items, low, high, depth, byte);
        high = lower_bound(set->items, low, high, depth, byte + 1);
        if (low < high && set->items[low].text.size == depth + 1) longest = &set->items[low];
    }
    return longest;
}

const spelling *spelling_set_find(const spelling_set *set, span text, size_t *at) {
    for (size_t start = *at; set->count && start < text.size; start++) {
        if (!set->starts_with[(uint8_t)text.data[start]]) continue;
        const spelling *found = longest_prefix(set, span_slice(text, start, text.size));
        if (!found) continue;
        *at = start;
        return found;
    }
    return NULL;
}
