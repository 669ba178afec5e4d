#include "quantize/inventory.h"

#include "quantize/import/coded_weight.h"
#include "quantize/network_tensors.h"

#include <assert.h>
#include <math.h>
#include <string.h>

void inventory_add_spelling(inventory *stock, module_names *names, const char *name) {
    size_t length = strlen(name) - (text_ends_with(name, ".weight") ? strlen(".weight") : 0);
    for (size_t i = 0; i < names->count; i += 2)
        if (strlen(names->spellings[i]) == length && memcmp(names->spellings[i], name, length) == 0) return;
    assert(names->count < COUNT_OF(names->spellings));
    names->spellings[names->count++] = arena_format(&stock->strings, "%.*s", (int)length, name);
    names->spellings[names->count++] = arena_format(&stock->strings, "%.*s.weight", (int)length, name);
}

qtensor *inventory_add(inventory *stock, const source_tensor *source, tensor_role role) {
    stock->items[stock->count] = (inventory_item){.source = source, .role = role};
    inventory_add_spelling(stock, &stock->items[stock->count].names, source->name);
    stock->tensors[stock->count] =
        (qtensor){.name = source->name, .shape = source->shape, .type = source->type, .slices = 1, .sqnr_db = INFINITY};
    return &stock->tensors[stock->count++];
}

static bool contains_any(const char *name, const char *const *parts) {
    while (*parts && !strstr(name, *parts))
        parts++;
    return *parts != NULL;
}

/* Outside a known decoder, roles can only be told from the names that models conventionally use. */
static tensor_role guess_role(const source_tensor *tensor) {
    const char *name = tensor->name;
    const tensor_shape *shape = &tensor->shape;
    if (!tensor->type->is_float || shape->rank < 2 || !shape->elements || text_ends_with(name, "bias") ||
        strcasestr(name, "norm"))
        return ROLE_PLAIN;
    if (shape->rank == 3 && strstr(name, "experts")) return ROLE_LINEAR;
    if (shape->rank > 2 || !text_ends_with(name, "weight") ||
        contains_any(name, (const char *const[]){"position", "pos_emb", "wpe.", "token_type", "relative_attention",
                                                 "router.", ".gate.", "expert_gate.", NULL}))
        return ROLE_ON_REQUEST;
    bool is_vocabulary = strcmp(name, "output.weight") == 0 || strcmp(name, "shared.weight") == 0 ||
                         contains_any(name, (const char *const[]){"embed", "wte.", "lm_head.", NULL});
    return is_vocabulary ? ROLE_VOCABULARY : ROLE_LINEAR;
}

static void add_other_tensor(inventory *stock, const source_tensor *tensor) {
    tensor_role role = guess_role(tensor);
    if (tensor->coded && role == ROLE_PLAIN) role = ROLE_ON_REQUEST;
    qtensor *added = inventory_add(stock, tensor, role);
    if (role == ROLE_LINEAR && tensor->shape.rank == 3)
        added->slices = (uint32_t)MIN_OF(tensor->shape.sides[0], MAX_MATRIX_SIDE);
    if (!stock->is_runnable) return;
    /* transformers loads the other parts of a multimodal model under this prefix, and saves them without it. */
    const char *name = tensor->name, *prefix = "model.";
    inventory_add_spelling(stock, &stock->items[stock->count - 1].names,
                           text_starts_with(name, prefix) ? name + strlen(prefix)
                                                          : arena_format(&stock->strings, "%s%s", prefix, name));
}

bool inventory_take(inventory *stock, const checkpoint *source, qerror *err) {
    const family *kind = family_named(checkpoint_architecture(source));
    const source_list *all = &source->tensors;
    *stock = (inventory){.is_runnable = kind != NULL};
    stock->items = arena_alloc(&stock->strings, all->count, sizeof *stock->items);
    stock->tensors = arena_alloc(&stock->strings, all->count, sizeof *stock->tensors);
    bool *is_taken = arena_alloc(&stock->strings, all->count, sizeof *is_taken);
    if (kind && !network_tensors_take(stock, source, kind, is_taken, err)) return false;
    for (size_t i = 0; i < all->count; i++) {
        const source_tensor *tensor = &all->items[i];
        if (is_taken[i]) continue;
        if (tensor->coded && tensor->coded->lacks_shape)
            return fail(
                err,
                "%s: optimum-quanto does not store the shape of %s, and qpack knows no such layer in a %s model; "
                "pack the float checkpoint",
                source->folder, tensor->name, checkpoint_architecture(source));
        add_other_tensor(stock, tensor);
    }
    return true;
}

void inventory_free(inventory *stock) {
    decoder_free(&stock->network);
    arena_free(&stock->strings);
}

uint64_t inventory_source_bytes(const inventory *stock, size_t first, size_t end) {
    uint64_t bytes = 0;
    for (size_t i = first; i < end; i++)
        bytes += stock->items[i].source->bytes;
    return bytes;
}
