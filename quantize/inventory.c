#include "quantize/inventory.h"

#include "quantize/family.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    inventory *stock;
    const checkpoint *source;
    const family *kind; /* or NULL */
    family_config config;
    bool *is_taken; /* for each of the checkpoint's tensors */
    qerror *err;
} builder;

static void add_spellings(inventory *stock, module_names *names, const char *module_name) {
    names->spellings[names->count++] = module_name;
    names->spellings[names->count++] = arena_format(&stock->strings, "%s.weight", module_name);
}

/* A module's name with the base prefix if it lacks it, and without if it has it. */
static const char *other_spelling(builder *b, const char *name) {
    return text_starts_with(name, b->kind->base) ? name + strlen(b->kind->base)
                                                 : arena_format(&b->stock->strings, "%s%s", b->kind->base, name);
}

static module_names names_of_module(builder *b, const char *module_name) {
    module_names names = {0};
    add_spellings(b->stock, &names, module_name);
    if (b->kind && strcmp(module_name, b->kind->head) != 0)
        add_spellings(b->stock, &names, other_spelling(b, module_name));
    return names;
}

static qtensor *add_item(builder *b, const source_tensor *source, tensor_role role) {
    inventory *stock = b->stock;
    size_t length = strlen(source->name) - (text_ends_with(source->name, ".weight") ? strlen(".weight") : 0);
    const char *module_name = arena_format(&stock->strings, "%.*s", (int)length, source->name);
    b->is_taken[source - b->source->tensors.items] = true;
    stock->items[stock->count] =
        (inventory_item){.source = source, .role = role, .names = names_of_module(b, module_name)};
    stock->tensors[stock->count] =
        (qtensor){.name = source->name, .shape = source->shape, .type = source->type, .slices = 1, .sqnr_db = INFINITY};
    return &stock->tensors[stock->count++];
}

static const source_tensor *find_tensor(builder *b, const char *name) {
    const source_tensor *found = checkpoint_find(b->source, name);
    return found ? found : checkpoint_find(b->source, other_spelling(b, name));
}

static const char *tensor_name(builder *b, const char *prefix, const char *module_name, const char *parameter) {
    return arena_format(&b->stock->strings, "%s%s.%s", prefix, module_name, parameter);
}

static bool check_tensor(builder *b, const source_tensor *found, const tensor_shape *expected) {
    if (!shape_equals(&found->shape, expected))
        return fail(b->err, "the tensor %s has the shape %s, and config.json implies %s", found->name,
                    text_of_shape(&found->shape).text, text_of_shape(expected).text);
    return found->type->is_float ||
           fail(b->err, "the tensor %s is %s; expected BF16, F16 or F32", found->name, found->type->name);
}

static qtensor *take(builder *b, const char *name, tensor_shape expected, tensor_role role) {
    const source_tensor *found = find_tensor(b, name);
    if (!found) error_set(b->err, "the tensor %s is missing, and config.json calls for it", name);
    return found && check_tensor(b, found, &expected) ? add_item(b, found, role) : NULL;
}

static tensor_shape matrix_shape(uint64_t rows, uint64_t columns) {
    return (tensor_shape){2, {rows, columns}, rows * columns};
}

static bool take_vector(builder *b, const char *name, uint32_t length, const qtensor **vector) {
    *vector = take(b, name, (tensor_shape){1, {length}, length}, ROLE_PLAIN);
    return *vector != NULL;
}

static bool take_norm(builder *b, const char *prefix, const char *name, module *norm) {
    uint32_t width = b->config.shape.width;
    return take_vector(b, tensor_name(b, prefix, name, "weight"), width, &norm->weight) &&
           (b->kind->norm != NORM_LAYER || take_vector(b, tensor_name(b, prefix, name, "bias"), width, &norm->bias));
}

static uint32_t part_rows(const decoder_shape *shape, stage_role role, uint32_t part, uint32_t parts) {
    if (role == STAGE_QKV && parts == 3) return (part == 0 ? shape->heads : shape->kv_heads) * shape->head_size;
    return decoder_stage_widths(shape, role).out / parts;
}

static bool take_stage(builder *b, const char *prefix, stage_role role, decoder_stage *stage) {
    const family_stage *names = &b->kind->stages[role];
    if (names->norm && !take_norm(b, prefix, names->norm, &stage->norm)) return false;
    while (stage->linear.count < MAX_LINEAR_PARTS && names->linear[stage->linear.count])
        stage->linear.count++;
    for (uint32_t i = 0; i < stage->linear.count; i++) {
        uint32_t rows = part_rows(&b->config.shape, role, i, stage->linear.count);
        uint32_t columns = decoder_stage_widths(&b->config.shape, role).in;
        qtensor *weight =
            take(b, tensor_name(b, prefix, names->linear[i], "weight"),
                 b->kind->transposed ? matrix_shape(columns, rows) : matrix_shape(rows, columns), ROLE_LINEAR);
        if (!weight) return false;
        weight->transposed = b->kind->transposed;
        stage->linear.parts[i].weight = weight;
        if (b->config.has_bias[role] &&
            !take_vector(b, tensor_name(b, prefix, names->linear[i], "bias"), rows, &stage->linear.parts[i].bias))
            return false;
    }
    return true;
}

/* A tied pair may be saved under either name, or under both. */
static bool take_embedding_and_tie(builder *b, const char *embedding_name, const char *head_name) {
    tensor_shape shape = matrix_shape(b->config.shape.vocabulary, b->config.shape.width);
    const source_tensor *head = b->config.tied ? checkpoint_find(b->source, head_name) : NULL;
    bool saved_as_head = head && !find_tensor(b, embedding_name);
    b->stock->network.token_embedding = take(b, saved_as_head ? head_name : embedding_name, shape, ROLE_VOCABULARY);
    if (!b->stock->network.token_embedding) return false;
    if (!b->config.tied) return true;
    b->stock->items[b->stock->count - 1].tied_names =
        names_of_module(b, saved_as_head ? b->kind->token_embedding : b->kind->head);
    if (!head || saved_as_head) return true;
    b->stock->tied_copy = head;
    b->is_taken[head - b->source->tensors.items] = true;
    return check_tensor(b, head, &shape);
}

static bool take_network(builder *b) {
    const family *kind = b->kind;
    decoder *network = &b->stock->network;
    const decoder_shape *shape = &b->config.shape;
    const char *head_name = tensor_name(b, "", kind->head, "weight");
    network->shape = *shape;
    if (!take_embedding_and_tie(b, tensor_name(b, kind->base, kind->token_embedding, "weight"), head_name))
        return false;
    if (kind->position_embedding) {
        network->position_embedding = take(b, tensor_name(b, kind->base, kind->position_embedding, "weight"),
                                           matrix_shape(shape->context, shape->width), ROLE_ON_REQUEST);
        if (!network->position_embedding) return false;
    }
    network->layers = must_alloc(shape->layers, sizeof *network->layers);
    b->stock->layer_starts = arena_alloc(&b->stock->strings, shape->layers + 1, sizeof(size_t));
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        b->stock->layer_starts[layer] = b->stock->count;
        const char *prefix = arena_format(&b->stock->strings, "%s%s%" PRIu32 ".", kind->base, kind->layer, layer);
        for (stage_role role = 0; role < LAYER_STAGES; role++)
            if (!take_stage(b, prefix, role, &network->layers[layer].stages[role])) return false;
    }
    b->stock->layer_starts[shape->layers] = b->stock->count;
    if (!take_norm(b, kind->base, kind->final_norm, &network->head.norm)) return false;
    network->head.linear.count = 1;
    network->head.linear.parts[0].weight =
        b->config.tied ? network->token_embedding
                       : take(b, head_name, matrix_shape(shape->vocabulary, shape->width), ROLE_VOCABULARY);
    b->stock->network_count = b->stock->count;
    return network->head.linear.parts[0].weight != NULL;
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

static bool is_buffer(const family *kind, const char *name) {
    for (size_t i = 0; i < MAX_FAMILY_LIST && kind->buffers[i]; i++)
        if (text_ends_with(name, kind->buffers[i])) return true;
    return false;
}

/* Running without a tensor that belongs to the network would give wrong text. */
static bool is_inside_network(builder *b, const char *name) {
    return text_starts_with(name, b->kind->base) || text_starts_with(name, b->kind->layer) ||
           text_starts_with(name, b->kind->head);
}

static bool take_the_rest(builder *b) {
    for (size_t i = 0; i < b->source->tensors.count; i++) {
        const source_tensor *tensor = &b->source->tensors.items[i];
        if (b->is_taken[i] || (b->kind && is_buffer(b->kind, tensor->name))) continue;
        if (b->kind && is_inside_network(b, tensor->name))
            return fail(b->err, "the tensor %s has no place in the %s model that config.json describes", tensor->name,
                        b->kind->model_type);
        tensor_role role = guess_role(tensor);
        qtensor *added = add_item(b, tensor, role);
        if (role == ROLE_LINEAR && tensor->shape.rank == 3)
            added->slices = (uint32_t)MIN_OF(tensor->shape.sides[0], MAX_MATRIX_SIDE);
    }
    return true;
}

bool inventory_take(inventory *stock, const checkpoint *source, qerror *err) {
    *stock = (inventory){0};
    builder b = {stock, source, family_named(checkpoint_architecture(source)), .err = err};
    stock->items = arena_alloc(&stock->strings, source->tensors.count, sizeof *stock->items);
    stock->tensors = arena_alloc(&stock->strings, source->tensors.count, sizeof *stock->tensors);
    b.is_taken = arena_alloc(&stock->strings, source->tensors.count, sizeof *b.is_taken);
    stock->is_runnable = b.kind != NULL;
    if (b.kind && !family_read_config(b.kind, source->config, &b.config, err))
        return fail_in(err, "%s: config.json", source->folder);
    return ((!b.kind || take_network(&b)) && take_the_rest(&b)) || fail_in(err, "%s", source->folder);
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
