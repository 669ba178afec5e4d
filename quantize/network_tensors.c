#include "quantize/network_tensors.h"

#include "quantize/family_config.h"
#include "quantize/import/coded_weight.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    inventory *stock;
    const checkpoint *source;
    const family_config *config;
    tensor_names names, loaded_names; /* the checkpoint's, and transformers' */
    bool *is_taken;
    uint32_t layer, expert; /* that the parts belong to */
    qerror *err;
} builder;

static const char *const *bases_of(const tensor_names *names, network_part part) {
    return part == PART_HEAD ? names->head_bases : names->bases;
}

static const char *module_name(const builder *b, const tensor_names *names, network_part part, const char *base) {
    arena *strings = &b->stock->strings;
    const char *name = names->parts[part], *mark = strchr(name, '#');
    if (mark) name = arena_format(strings, "%.*s%" PRIu32 "%s", (int)(mark - name), name, b->expert, mark + 1);
    return part < FIRST_LAYER_PART ? arena_format(strings, "%s%s", base, name)
                                   : arena_format(strings, "%s%s%" PRIu32 ".%s", base, names->layer, b->layer, name);
}

/* Fused experts may be a parameter themselves, and then have no ".weight". */
static const source_tensor *find_tensor(const builder *b, network_part part, const char *parameter) {
    const char *const *bases = bases_of(&b->names, part);
    const source_tensor *found = NULL;
    for (size_t i = 0; b->names.parts[part] && !found && i < MAX_NAME_LIST && bases[i]; i++) {
        const char *name = module_name(b, &b->names, part, bases[i]);
        found = checkpoint_find(b->source, arena_format(&b->stock->strings, "%s.%s", name, parameter));
        if (!found && part >= PART_EXPERT_GATE) found = checkpoint_find(b->source, name);
    }
    return found;
}

static const source_tensor *need_tensor(const builder *b, network_part part, const char *parameter) {
    const source_tensor *found = find_tensor(b, part, parameter);
    if (!found)
        error_set(b->err, "the tensor %s.%s is missing, and config.json calls for it",
                  module_name(b, &b->names, part, bases_of(&b->names, part)[0]), parameter);
    return found;
}

static bool check_tensor(const builder *b, const source_tensor *found, const tensor_shape *expected) {
    if (!shape_equals(&found->shape, expected))
        return fail(b->err, "the tensor %s has the shape %s, and config.json implies %s", found->name,
                    text_of_shape(&found->shape).text, text_of_shape(expected).text);
    return found->type->is_float ||
           fail(b->err, "the tensor %s is %s; expected BF16, F16 or F32", found->name, found->type->name);
}

static void mark_taken(const builder *b, const source_tensor *tensor) {
    b->is_taken[tensor - b->source->tensors.items] = true;
}

static inventory_item *item_of(const builder *b, const qtensor *tensor) {
    return &b->stock->items[inventory_index(b->stock, tensor)];
}

static void add_loaded_spellings(const builder *b, network_part part, module_names *names) {
    const char *const *bases = bases_of(&b->loaded_names, part);
    for (size_t i = 0; i < 2 && bases[i]; i++)
        inventory_add_spelling(b->stock, names, module_name(b, &b->loaded_names, part, bases[i]));
    /* Earlier releases of transformers changed the base alone. */
    inventory_add_spelling(b->stock, names, module_name(b, &b->names, part, bases[0]));
}

/* Not every library stores the shape of a quantized weight. */
static const source_tensor *with_shape(const builder *b, const source_tensor *found, const tensor_shape *expected) {
    if (!found->coded || !found->coded->lacks_shape || expected->rank != 2) return found;
    coded_weight shaped = *found->coded;
    if (!coded_set_shape(&shaped, expected->sides[0], expected->sides[1])) return found;
    source_tensor *copy = arena_alloc(&b->stock->strings, 1, sizeof *copy);
    *copy = coded_as_floats(&shaped, found->name, &b->stock->strings);
    return copy;
}

static qtensor *take(const builder *b, network_part part, const char *parameter, tensor_shape expected,
                     tensor_role role) {
    const source_tensor *found = need_tensor(b, part, parameter);
    if (!found) return NULL;
    mark_taken(b, found);
    found = with_shape(b, found, &expected);
    if (!check_tensor(b, found, &expected)) return NULL;
    qtensor *tensor = inventory_add(b->stock, found, role);
    if (strcmp(parameter, "weight") == 0) add_loaded_spellings(b, part, &item_of(b, tensor)->names);
    return tensor;
}

static bool take_vector(const builder *b, network_part part, const char *parameter, uint32_t length,
                        const qtensor **vector) {
    *vector = take(b, part, parameter, (tensor_shape){1, {length}, length}, ROLE_PLAIN);
    return *vector != NULL;
}

static bool take_norm(const builder *b, network_part part, uint32_t length, decoder_module *norm) {
    return take_vector(b, part, "weight", length, &norm->weight) &&
           (b->config->shape.norm != NORM_LAYER || take_vector(b, part, "bias", length, &norm->bias));
}

static tensor_shape matrix_shape(uint64_t rows, uint64_t columns) {
    return (tensor_shape){2, {rows, columns}, rows * columns};
}

typedef struct {
    uint32_t rows, columns;
    bool has_bias;
    uint32_t experts; /* that lie in the one tensor, or 0 */
} linear_form;

static bool is_transposed(const builder *b, network_part part) {
    return (b->names.transposed && part >= FIRST_LAYER_PART) ||
           (b->names.transposed_experts && part >= PART_EXPERT_GATE);
}

/* Appends the module to the stack. */
static qtensor *take_linear(const builder *b, network_part part, linear_form form, linear_stack *stack) {
    tensor_shape shape =
        is_transposed(b, part) ? matrix_shape(form.columns, form.rows) : matrix_shape(form.rows, form.columns);
    if (form.experts)
        shape = (tensor_shape){3, {form.experts, shape.sides[0], shape.sides[1]}, form.experts * shape.elements};
    /* Quantizers turn a Conv1D into a linear layer. The file describes the float model all the same. */
    const source_tensor *found = find_tensor(b, part, "weight");
    bool is_coded = found && found->coded && !form.experts;
    qtensor *weight = take(b, part, "weight", is_coded ? matrix_shape(form.rows, form.columns) : shape,
                           part == PART_ROUTER ? ROLE_ON_REQUEST : ROLE_LINEAR);
    if (!weight) return NULL;
    weight->shape = shape;
    weight->transposed = is_transposed(b, part);
    weight->slices = MAX_OF(form.experts, 1);
    decoder_module *added = &stack->parts[stack->count++];
    added->weight = weight;
    return !form.has_bias || take_vector(b, part, "bias", form.rows, &added->bias) ? weight : NULL;
}

static bool shares_matrix(const builder *b, network_part part, network_part other) {
    return strcmp(b->names.parts[part], b->names.parts[other]) == 0;
}

static bool take_qkv(const builder *b, linear_stack *stack) {
    const decoder_shape *shape = &b->config->shape;
    bool is_one = shares_matrix(b, PART_QUERY, PART_KEY);
    uint32_t turned_heads = b->names.paired_rope ? shape->heads + shape->kv_heads : 0;
    for (network_part part = PART_QUERY; part <= (is_one ? PART_QUERY : PART_VALUE); part++) {
        uint32_t heads = (part == PART_QUERY ? shape->heads : shape->kv_heads) + (is_one ? 2 * shape->kv_heads : 0);
        linear_form form = {heads * shape->head_size, shape->width, b->config->qkv_bias, 0};
        qtensor *weight = take_linear(b, part, form, stack);
        if (!weight) return false;
        head_order order = {shape->head_size, MIN_OF(turned_heads, heads),
                            b->names.grouped_qkv ? shape->heads / shape->kv_heads : 0};
        turned_heads -= order.paired_heads;
        if (!order.paired_heads && !order.group_queries) continue;
        if (form.has_bias) return fail(b->err, "%s has a bias, which is not implemented in this layout", weight->name);
        weight->source_order = order;
    }
    for (network_part part = PART_KEY; is_one && part <= PART_VALUE; part++)
        add_loaded_spellings(b, part, &item_of(b, stack->parts[0].weight)->names);
    return true;
}

/* `gate` is the first of the MLP's three parts, and `form` that of its up matrix. */
static bool take_mlp(const builder *b, network_part gate, linear_form form, linear_stack *in, linear_stack *out) {
    network_part up = gate + 1, down = gate + 2;
    bool is_gated = b->config->shape.gated_mlp;
    if (is_gated && shares_matrix(b, gate, up)) {
        qtensor *both = take_linear(b, gate, (linear_form){2 * form.rows, form.columns, false, form.experts}, in);
        if (!both) return false;
        both->slices *= 2;
        *in = (linear_stack){2, {{both, NULL, b->names.up_first}, {both, NULL, !b->names.up_first}}};
    } else if ((is_gated && !take_linear(b, gate, form, in)) || !take_linear(b, up, form, in))
        return false;
    return take_linear(b, down, (linear_form){form.columns, form.rows, form.has_bias, form.experts}, out);
}

/* Families differ in the keys for these sizes, and in what those mean, so they are taken from a tensor's last sides. */
static bool measure(const builder *b, network_part part, bool columns, uint32_t max, uint32_t *size) {
    const source_tensor *found = need_tensor(b, part, "weight");
    if (!found) return false;
    const tensor_shape *shape = &found->shape;
    uint64_t side = shape->rank < 2 ? 0 : shape->sides[shape->rank - (columns == is_transposed(b, part) ? 2 : 1)];
    if (found->coded && found->coded->lacks_shape) side = shape->elements / b->config->shape.width; /* its other side */
    *size = (uint32_t)side;
    return (side >= 1 && side <= max) ||
           fail(b->err, "the tensor %s has the shape %s; expected 1 to %" PRIu32 " %s", found->name,
                text_of_shape(shape).text, max, columns ? "inputs" : "experts");
}

static bool take_experts(builder *b, expert_mixture *mixture) {
    bool are_fused = !strchr(b->names.parts[PART_EXPERT_DOWN], '#');
    linear_form form = {.columns = b->config->shape.width, .experts = are_fused ? mixture->count : 0};
    b->expert = 0;
    if (!measure(b, PART_EXPERT_DOWN, true, MAX_WIDTH, &form.rows)) return false;
    decoder_shape *shape = &b->stock->network.shape;
    shape->mlp_width = MAX_OF(shape->mlp_width, form.rows);
    mixture->experts = must_alloc(mixture->count, sizeof *mixture->experts);
    for (; b->expert < mixture->count; b->expert++) {
        expert *own = &mixture->experts[b->expert];
        if (b->expert && are_fused) {
            *own = own[-1];
            own->in.parts[0].slice += 2;
            own->in.parts[1].slice += 2;
            own->out.parts[0].slice++;
        } else if (!take_mlp(b, PART_EXPERT_GATE, form, &own->in, &own->out))
            return false;
    }
    return true;
}

static bool take_router(const builder *b, expert_mixture *mixture) {
    decoder_shape *shape = &b->stock->network.shape;
    mixture->chosen = b->config->layers[b->layer].chosen;
    mixture->renormalizes = b->config->renormalizes;
    if (!measure(b, PART_ROUTER, false, MAX_EXPERTS, &mixture->count) ||
        !take_linear(b, PART_ROUTER, (linear_form){mixture->count, shape->width, false, 0}, &mixture->router))
        return false;
    shape->experts = MAX_OF(shape->experts, mixture->count);
    shape->chosen = MAX_OF(shape->chosen, mixture->chosen);
    return mixture->chosen <= mixture->count ||
           fail(b->err, "config.json chooses %" PRIu32 " experts, and layer %" PRIu32 " has %" PRIu32, mixture->chosen,
                b->layer, mixture->count);
}

static bool take_mlps(builder *b, decoder_layer *layer) {
    const family_config *config = b->config;
    bool is_mixture = config->layers[b->layer].chosen && !find_tensor(b, PART_DOWN, "weight");
    linear_form form = {config->shape.mlp_width, config->shape.width, config->mlp_bias, 0};
    if (is_mixture && !take_router(b, &layer->mixture)) return false;
    if (!is_mixture || config->shared_expert) {
        if ((is_mixture && !measure(b, PART_SHARED_DOWN, true, MAX_WIDTH, &form.rows)) ||
            !take_mlp(b, is_mixture ? PART_SHARED_GATE : PART_GATE, form, &layer->stages[STAGE_MLP_IN].linear,
                      &layer->stages[STAGE_MLP_OUT].linear))
            return false;
        b->stock->network.shape.mlp_width = MAX_OF(b->stock->network.shape.mlp_width, form.rows);
    }
    return !is_mixture || take_experts(b, &layer->mixture);
}

static bool take_attention(const builder *b, decoder_layer *layer) {
    const decoder_shape *shape = &b->config->shape;
    const linear_form out = {shape->width, shape->heads * shape->head_size, b->config->attention_out_bias, 0};
    decoder_attention *attention = &layer->attention;
    attention->window = b->config->layers[b->layer].window;
    attention->rope = b->config->layers[b->layer].rope;
    return take_qkv(b, &layer->stages[STAGE_QKV].linear) &&
           (!b->config->head_norms || (take_norm(b, PART_QUERY_NORM, shape->head_size, &attention->query_norm) &&
                                       take_norm(b, PART_KEY_NORM, shape->head_size, &attention->key_norm))) &&
           take_linear(b, PART_ATTENTION_OUT, out, &layer->stages[STAGE_ATTENTION_OUT].linear);
}

/* Of the two stages from `first` on. */
static bool take_norms(const builder *b, network_part main_norm, network_part output_norm, decoder_stage *first) {
    uint32_t width = b->config->shape.width;
    return take_norm(b, main_norm, width, b->config->norms_come_first ? &first->norm : &first[1].sum_norm) &&
           (!b->names.parts[output_norm] || take_norm(b, output_norm, width, &first[1].output_norm));
}

static bool take_layer(builder *b, decoder_layer *layer) {
    return take_norms(b, PART_ATTENTION_NORM, PART_ATTENTION_OUT_NORM, &layer->stages[STAGE_QKV]) &&
           take_attention(b, layer) && take_norms(b, PART_MLP_NORM, PART_MLP_OUT_NORM, &layer->stages[STAGE_MLP_IN]) &&
           take_mlps(b, layer);
}

/* Quantizing one of a tied pair leaves two different tensors, whatever the config says. */
static bool is_tied(const builder *b) {
    const source_tensor *table = find_tensor(b, PART_TOKENS, "weight"), *head = find_tensor(b, PART_HEAD, "weight");
    return b->config->tied && !(table && head && (table->coded || head->coded));
}

/* A tied pair may be saved under either name, or under both. */
static bool take_embedding_and_tie(const builder *b, tensor_shape shape) {
    const source_tensor *head = is_tied(b) ? find_tensor(b, PART_HEAD, "weight") : NULL;
    bool saved_as_head = head && !find_tensor(b, PART_TOKENS, "weight");
    qtensor *table = take(b, saved_as_head ? PART_HEAD : PART_TOKENS, "weight", shape, ROLE_VOCABULARY);
    b->stock->network.token_embedding = table;
    if (!table || !is_tied(b)) return table;
    network_part other = saved_as_head ? PART_TOKENS : PART_HEAD;
    module_names *tied_names = &item_of(b, table)->tied_names;
    inventory_add_spelling(b->stock, tied_names, module_name(b, &b->names, other, bases_of(&b->names, other)[0]));
    add_loaded_spellings(b, other, tied_names);
    if (!head || saved_as_head) return true;
    b->stock->tied_copy = head;
    mark_taken(b, head);
    return check_tensor(b, head, &shape);
}

static bool take_start(const builder *b, decoder *network) {
    const decoder_shape *shape = &b->config->shape;
    if (!take_embedding_and_tie(b, matrix_shape(shape->vocabulary, shape->embedding_width))) return false;
    if (b->names.parts[PART_POSITIONS]) {
        tensor_shape table = matrix_shape(shape->first_position_row + shape->context, shape->width);
        network->position_embedding = take(b, PART_POSITIONS, "weight", table, ROLE_ON_REQUEST);
        if (!network->position_embedding) return false;
    }
    return shape->embedding_width == shape->width ||
           take_linear(b, PART_EMBEDDING_PROJECTION, (linear_form){shape->width, shape->embedding_width, false, 0},
                       &network->embedding_projection.linear);
}

static bool take_end(const builder *b, decoder *network) {
    const decoder_shape *shape = &b->config->shape;
    bool narrows = shape->embedding_width != shape->width;
    decoder_stage *last = narrows ? &network->head_projection : &network->head;
    if ((!b->config->lacks_final_norm && !take_norm(b, PART_FINAL_NORM, shape->width, &last->norm)) ||
        (narrows && !take_linear(b, PART_HEAD_PROJECTION, (linear_form){shape->embedding_width, shape->width, false, 0},
                                 &last->linear)))
        return false;
    const qtensor *head = is_tied(b) ? network->token_embedding
                                     : take(b, PART_HEAD, "weight",
                                            matrix_shape(shape->vocabulary, shape->embedding_width), ROLE_VOCABULARY);
    network->head.linear = (linear_stack){1, {{.weight = head}}};
    b->stock->is_untied = b->config->tied && !is_tied(b);
    if (head) item_of(b, head)->normalizes_rows = b->config->normalizes_head;
    return head;
}

static bool take_network(builder *b) {
    inventory *stock = b->stock;
    decoder *network = &stock->network;
    uint32_t layers = b->config->shape.layers;
    *network = (decoder){b->config->shape, .layers = must_alloc(layers, sizeof *network->layers)};
    network->shape.mlp_width = 0;
    stock->layer_starts = arena_alloc(&stock->strings, layers + 1, sizeof(size_t));
    if (!take_start(b, network)) return false;
    for (b->layer = 0; b->layer < layers; b->layer++) {
        stock->layer_starts[b->layer] = stock->count;
        if (!take_layer(b, &network->layers[b->layer])) return false;
    }
    stock->layer_starts[layers] = stock->count;
    bool ok = take_end(b, network);
    stock->network_count = stock->count;
    return ok;
}

static bool is_buffer(const builder *b, const char *name) {
    for (size_t i = 0; i < MAX_NAME_LIST && b->names.buffers[i]; i++)
        if (text_ends_with(name, b->names.buffers[i])) return true;
    return false;
}

/* Running without a tensor that belongs to the network would give wrong text. */
static bool check_the_rest(const builder *b) {
    const char *first = b->stock->items[b->stock->layer_starts[0]].source->name, *layer = strstr(first, b->names.layer);
    size_t inside = layer > first ? (size_t)(layer - first) : strlen(b->names.layer); /* the base, if there is one */
    for (size_t i = 0; i < b->source->tensors.count; i++) {
        const char *name = b->source->tensors.items[i].name;
        b->is_taken[i] |= is_buffer(b, name) || b->source->tensors.items[i].is_idle;
        if (!b->is_taken[i] && (strncmp(name, first, inside) == 0 || text_starts_with(name, b->names.parts[PART_HEAD])))
            return fail(b->err, "the tensor %s has no place in the %s model that config.json describes", name,
                        checkpoint_architecture(b->source));
    }
    return true;
}

/* Tries the family's layouts in turn. If none fits, the one that came furthest says why. */
static bool take_any_layout(builder *b, const family *kind, qerror *err) {
    size_t furthest = 0;
    for (size_t i = 0; i < MAX_LAYOUTS && kind->layouts[i]; i++) {
        decoder_free(&b->stock->network);
        b->stock->count = 0;
        b->stock->tied_copy = NULL;
        memset(b->is_taken, 0, b->source->tensors.count * sizeof *b->is_taken);
        b->names = tensor_names_complete(kind->layouts[i]);
        if (take_network(b) && check_the_rest(b)) return true;
        if (i == 0 || b->stock->count > furthest) *err = *b->err;
        furthest = MAX_OF(furthest, b->stock->count);
    }
    return false;
}

bool network_tensors_take(inventory *stock, const checkpoint *source, const family *kind, bool *is_taken, qerror *err) {
    family_config config;
    if (!family_read_config(kind, source->config, &config, err)) return fail_in(err, "%s: config.json", source->folder);
    qerror of_layout;
    builder b = {stock, source, &config, .loaded_names = tensor_names_complete(kind->layouts[0]), .err = &of_layout};
    b.is_taken = is_taken;
    return take_any_layout(&b, kind, err) || fail_in(err, "%s", source->folder);
}
