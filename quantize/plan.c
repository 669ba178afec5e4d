#include "quantize/plan.h"

#include "quantize/import/keep.h"

#include <string.h>

static bool matches_module(const rule *candidate, const module_names *names, bool *matches, qerror *err) {
    return rule_matches(candidate, names->spellings, names->count, matches, err);
}

/* Rules for the two names of a tied pair may differ only where one of them covers both names, and so is the general
 * case to which the other is an exception. */
static bool find_rule(const rule_set *rules, const inventory_item *item, const rule **found, qerror *err) {
    const rule *tied;
    if (!rules_find(rules, item->names.spellings, item->names.count, found, err) ||
        !rules_find(rules, item->tied_names.spellings, item->tied_names.count, &tied, err))
        return false;
    if (!*found) *found = tied;
    if (!tied || scheme_equals((*found)->scheme, tied->scheme)) return true;
    bool own_is_general, tied_is_general;
    if (!matches_module(*found, &item->tied_names, &own_is_general, err) ||
        !matches_module(tied, &item->names, &tied_is_general, err))
        return false;
    if (own_is_general) *found = tied;
    return own_is_general || tied_is_general ||
           fail(err,
                "%s and %s are tied and stored once, but the rules \"%s\" and \"%s\" conflict; give both one scheme",
                item->names.spellings[0], item->tied_names.spellings[0], (*found)->name, tied->name);
}

static bool choose_scheme(inventory_item *item, const rule *named, const scheme *fallback, qerror *err) {
    const tensor_shape *shape = &item->source->shape;
    if (item->role == ROLE_PLAIN)
        return !named || named->is_pattern || named->scheme.method == METHOD_KEEP ||
               fail(err, "the rule \"%s\" names a norm, a bias or the like, which always stays as it is", named->name);
    item->must_rotate = named && named->scheme.encoding.rotated;
    if (named)
        item->scheme = named->scheme;
    else if (fallback && item->role != ROLE_ON_REQUEST)
        item->scheme = *fallback;
    if (item->role == ROLE_VOCABULARY && (!named || item->scheme.covers_vocabulary))
        item->scheme = scheme_for_vocabulary(item->scheme, (uint32_t)MIN_OF(shape->sides[1], MAX_MATRIX_SIDE));
    item->scheme.covers_vocabulary = false;
    return true;
}

/* An embedding is only looked up, and calibration does not see what passes between it and its projections. */
static bool has_no_known_input(const inventory *stock, size_t index) {
    const decoder *network = &stock->network;
    const qtensor *tensor = &stock->tensors[index];
    return stock->is_runnable && tensor != decoder_last_stage(network)->linear.parts[0].weight &&
           (index < stock->layer_starts[0] || tensor == network->head.linear.parts[0].weight);
}

/* Without feedback, rotation can do harm, so a search does not bring it along by itself. */
static void drop_calibration(scheme *chosen) {
    if (chosen->is_open && chosen->gptq) chosen->encoding.rotated = false;
    chosen->awq = chosen->gptq = false;
}

static uint64_t column_count(const inventory_item *item, const qtensor *tensor) {
    const tensor_shape *shape = &tensor->shape;
    if (item->role == ROLE_LINEAR) return shape->sides[shape->rank - (tensor->transposed ? 2 : 1)];
    return shape->elements / shape->sides[0]; /* a convolution has a row for each output channel */
}

static bool check_can_keep(const inventory *stock, size_t index, encoding stored, qerror *err) {
    const qtensor *tensor = &stock->tensors[index];
    if (stock->items[index].normalizes_rows) return fail(err, "the model normalizes its rows");
    bool is_looked_up = tensor == stock->network.token_embedding || tensor == stock->network.position_embedding;
    return !stored.reordered || !is_looked_up || fail(err, "an embedding cannot have its columns reordered");
}

static bool lay_out_kept(inventory *stock, size_t index, qerror *err) {
    const inventory_item *item = &stock->items[index];
    const coded_weight *weight = item->source->coded;
    qtensor *tensor = &stock->tensors[index];
    encoding stored;
    qerror reason;
    if (!keep_encoding(weight, tensor, &stored, &reason) || !check_can_keep(stock, index, stored, &reason))
        return fail(err,
                    "its codes cannot be kept, because %s; a rule such as {\"%s\": \"int8wo\"} in --map requantizes it",
                    reason.message, item->names.spellings[0]);
    tensor->scheme = keep_label(weight, &stock->strings);
    tensor->is_matrix = true;
    return matrix_layout_init(&tensor->layout, stored, weight->codes.rows / tensor->slices, weight->codes.columns,
                              err) &&
           tensor_measure(tensor, err);
}

static bool lay_out(inventory *stock, size_t index, qerror *err) {
    const inventory_item *item = &stock->items[index];
    qtensor *tensor = &stock->tensors[index];
    if (item->keeps_codes) return lay_out_kept(stock, index, err);
    bool keeps = item->scheme.method == METHOD_KEEP;
    tensor->scheme = arena_format(&stock->strings, "%s", scheme_name(item->scheme).text);
    /* Kernels read only matrices, so the network's are tiled even where their values are kept. */
    tensor->is_matrix = item->role != ROLE_PLAIN && (!keeps || index < stock->network_count);
    if (!tensor->is_matrix) return tensor_measure(tensor, err);
    uint64_t columns = column_count(item, tensor);
    return matrix_layout_init(&tensor->layout,
                              keeps ? encoding_of_floats(tensor->type->codes) : scheme_encoding(item->scheme, columns),
                              tensor->shape.elements / tensor->slices / columns, columns, err) &&
           tensor_measure(tensor, err);
}

static bool refuse_unmatched(const inventory *stock, const rule *unmatched, qerror *err) {
    nearest_name nearest = {.wanted = unmatched->name + (unmatched->regex ? strlen(REGEX_PREFIX) : 0)};
    nearest_name_offer(&nearest, "_default");
    for (size_t i = 0; i < stock->count; i++) {
        const inventory_item *item = &stock->items[i];
        if (item->role != ROLE_PLAIN) nearest_name_offer(&nearest, item->names.spellings[0]);
        if (item->tied_names.count) nearest_name_offer(&nearest, item->tied_names.spellings[0]);
    }
    return fail(err,
                "the rule \"%s\" matches no module that can be quantized; the nearest name is \"%s\", and a key "
                "must match a whole name",
                unmatched->name, nearest.best);
}

/* For the few rules that decided nothing: one that an earlier rule overshadows is still in order. */
static bool check_rule_matches(const inventory *stock, const rule *idle, qerror *err) {
    for (size_t i = 0; i < stock->count; i++) {
        const inventory_item *item = &stock->items[i];
        if (item->role == ROLE_PLAIN && idle->scheme.method != METHOD_KEEP) continue;
        bool own, tied;
        if (!matches_module(idle, &item->names, &own, err) || !matches_module(idle, &item->tied_names, &tied, err))
            return false;
        if (own || tied) return true;
    }
    return refuse_unmatched(stock, idle, err);
}

bool plan_schemes(inventory *stock, const rule_set *rules, const scheme *fallback, qerror *err) {
    if (rules->has_default) fallback = &rules->fallback;
    bool *has_decided = arena_alloc(&stock->strings, rules->count, sizeof *has_decided);
    for (size_t i = 0; i < stock->count; i++) {
        inventory_item *item = &stock->items[i];
        const rule *named;
        bool is_coded = item->source->coded && !stock->ignores_codes;
        if (!find_rule(rules, item, &named, err) || !choose_scheme(item, named, is_coded ? NULL : fallback, err))
            return false;
        item->keeps_codes = is_coded && item->scheme.method == METHOD_KEEP;
        bool takes_no_part = stock->is_runnable && i >= stock->network_count;
        if (has_no_known_input(stock, i) || (takes_no_part && item->scheme.is_open)) drop_calibration(&item->scheme);
        if (!lay_out(stock, i, err)) return fail_in(err, "tensor %s", item->source->name);
        if (named && (item->role != ROLE_PLAIN || named->scheme.method == METHOD_KEEP))
            has_decided[named - rules->rules] = true;
    }
    for (size_t i = 0; i < rules->count; i++)
        if (!has_decided[i] && !check_rule_matches(stock, &rules->rules[i], err)) return false;
    return plan_settle_rotation(stock, err);
}

/* Equal for two matrices whose columns lie in one order. */
static uint64_t order_checksum(const inventory *stock, const qtensor *tensor) {
    const inventory_item *item = &stock->items[inventory_index(stock, tensor)];
    return item->keeps_codes ? item->source->coded->order_checksum : 0;
}

static bool settle_stack(inventory *stock, const linear_stack *stack, qerror *err) {
    const qtensor *plain = NULL;
    for (uint32_t i = 0; i < stack->count; i++) {
        const qtensor *part = stack->parts[i].weight, *first = stack->parts[0].weight;
        if (part->layout.encoding.inputs != first->layout.encoding.inputs)
            return fail(err,
                        "%s and %s read one input, but %s and %s round it differently; give them schemes that agree",
                        first->name, part->name, first->scheme, part->scheme);
        if (order_checksum(stock, part) != order_checksum(stock, first))
            return fail(err,
                        "%s and %s read one input, but act-order has its columns in another order for each; "
                        "give both a scheme, which requantizes them",
                        first->name, part->name);
        if (!part->layout.encoding.rotated) plain = part;
    }
    for (uint32_t i = 0; plain && i < stack->count; i++) {
        size_t index = inventory_index(stock, stack->parts[i].weight);
        inventory_item *item = &stock->items[index];
        if (!item->scheme.encoding.rotated) continue;
        if (item->must_rotate)
            return fail(err, "%s and %s read one input, so the rules must rotate both or neither", item->source->name,
                        plain->name);
        item->scheme.encoding.rotated = false;
        if (!lay_out(stock, index, err)) return false;
    }
    return true;
}

bool plan_settle_rotation(inventory *stock, qerror *err) {
    for (uint32_t i = 0; stock->is_runnable && i < stock->network.shape.layers; i++) {
        const decoder_layer *layer = &stock->network.layers[i];
        if (!settle_stack(stock, &layer->stages[STAGE_QKV].linear, err) ||
            !settle_stack(stock, &layer->stages[STAGE_MLP_IN].linear, err))
            return false;
        for (uint32_t e = 0; e < layer->mixture.count; e++)
            if (!settle_stack(stock, &layer->mixture.experts[e].in, err)) return false;
    }
    return true;
}

bool plan_rotate_all(inventory *stock, qerror *err) {
    for (size_t i = 0; i < stock->count; i++) {
        inventory_item *item = &stock->items[i];
        if (item->role != ROLE_LINEAR || item->scheme.encoding.rotated || !scheme_can_rotate(item->scheme)) continue;
        item->scheme.encoding.rotated = true;
        if (!lay_out(stock, i, err)) return false;
    }
    return plan_settle_rotation(stock, err);
}

bool plan_resize(inventory *stock, size_t index, scheme resized, qerror *err) {
    scheme *open = &stock->items[index].scheme;
    bool is_quantized = !encoding_is_float(resized.encoding);
    resized.gptq = open->gptq && is_quantized;
    resized.encoding.rotated = open->encoding.rotated && is_quantized;
    resized.is_open = true;
    *open = resized;
    return lay_out(stock, index, err);
}

static bool any_scheme(const inventory *stock, bool (*is_wanted)(scheme)) {
    for (size_t i = 0; i < stock->count; i++)
        if (is_wanted(stock->items[i].scheme)) return true;
    return false;
}

static bool uses_awq(scheme chosen) {
    return chosen.awq;
}

static bool uses_gptq(scheme chosen) {
    return chosen.gptq;
}

static bool is_open(scheme chosen) {
    return chosen.is_open;
}

static bool is_rotated(scheme chosen) {
    return chosen.encoding.rotated;
}

bool plan_uses_awq(const inventory *stock) {
    return any_scheme(stock, uses_awq);
}

bool plan_uses_gptq(const inventory *stock) {
    return any_scheme(stock, uses_gptq);
}

bool plan_is_open(const inventory *stock) {
    return any_scheme(stock, is_open);
}

bool plan_is_rotated(const inventory *stock) {
    return any_scheme(stock, is_rotated);
}

cJSON *plan_to_map(const inventory *stock) {
    cJSON *map = must(cJSON_CreateObject());
    for (size_t i = 0; i < stock->count; i++)
        if (stock->items[i].role != ROLE_PLAIN)
            cJSON_AddStringToObject(map, stock->items[i].names.spellings[0],
                                    stock->items[i].keeps_codes ? "none" : stock->tensors[i].scheme);
    return map;
}
