#include "runtime/tokenizer/tokenizer.h"

#include "common/memory.h"

#include <stdlib.h>

void token_list_append(token_list *list, int32_t id) {
    if (list->count == list->capacity) list->ids = must_reserve(list->ids, &list->capacity, list->count + 1, sizeof id);
    list->ids[list->count++] = id;
}

void token_list_free(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}
