/* Finds items by name in an array of structures whose first member is `const char *name`. */
#pragma once

#include <stddef.h>

typedef struct {
    const char ***sorted; /* each points at an item */
    size_t count;
} name_index;

/* The items must stay where they are. Returns a name that two of them share, or NULL. */
const char *name_index_build(name_index *index, void *items, size_t count, size_t item_bytes);

/* The last item of that name, or NULL. */
void *name_index_find(const name_index *index, const char *name);
void name_index_free(name_index *index);
