/* Finds added tokens in text: the leftmost spelling, and the longest of those that start there. */
#pragma once

#include "runtime/tokenizer/section.h"

typedef struct {
    span text;
    const added_row *token;
} spelling;

/* A zeroed set is empty. */
typedef struct {
    arena pool;
    spelling *items;
    size_t count, capacity;
    bool starts_with[BYTE_VALUES];
} spelling_set;

/* Copies `text`, unless it is empty, and borrows `token`. Sort the set before searching it. */
void spelling_set_add(spelling_set *set, span text, const added_row *token);
void spelling_set_sort(spelling_set *set);
void spelling_set_free(spelling_set *set);

/* The first spelling at or after *at, which moves to its start; or NULL. */
const spelling *spelling_set_find(const spelling_set *set, span text, size_t *at);
