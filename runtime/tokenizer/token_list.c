#include "runtime/tokenizer/tokenizer.h"

#include "common/memory.h"

#include <stdlib.h>

void token_list_append(token_list *list, int32_t id) {
    if (list->count == list->capacity) list->ids = must_reserve(list->ids, &list->capacity, list->count + 1, sizeof id);
    list->ids[list->count++] = id;
}

void token_list_extend(token_list *list, const int32_t *ids, size_t count) {
    list->ids = must_reserve(list->ids, &list->capacity, list->count + count, sizeof *ids);
    for (size_t i = 0; i < count; i++)
        list->ids[list->count++] = ids[i];
}

void token_list_free(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}
