#include "quantize/plan.h"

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
    if (named)
        item->scheme = named->scheme;
    else if (fallback && item->role == ROLE_LINEAR)
        item->scheme = *fallback;
    else if (fallback && item->role == ROLE_VOCABULARY)
        item->scheme = scheme_for_vocabulary(*fallback, (uint32_t)MIN_OF(shape->sides[1], MAX_MATRIX_SIDE));
    return true;
}

/* An embedding is only looked up, and calibration does not see what passes between it and its projections. */
static bool has_no_known_input(const inventory *stock, size_t index) {
    const decoder *network = &stock->network;
    const qtensor *tensor = &stock->tensors[index];
    return stock->is_runnable && tensor != decoder_last_stage(network)->linear.parts[0].weight &&
           (index < stock->layer_starts[0] || tensor == network->head.linear.parts[0].weight);
}

static uint64_t column_count(const inventory_item *item, const qtensor *tensor) {
    const tensor_shape *shape = &tensor->shape;
    if (item->role == ROLE_LINEAR) return shape->sides[shape->rank - (tensor->transposed ? 2 : 1)];
    return shape->elements / shape->sides[0]; /* a convolution has a row for each output channel */
}

static bool lay_out(inventory *stock, size_t index, qerror *err) {
    const inventory_item *item = &stock->items[index];
    qtensor *tensor = &stock->tensors[index];
    bool keeps = item->scheme.method == METHOD_KEEP;
    tensor->scheme = arena_format(&stock->strings, "%s", scheme_name(item->scheme).text);
    /* Kernels read only matrices, so the network's are tiled even where their values are kept. */
    tensor->is_matrix = item->role != ROLE_PLAIN && (!keeps || index < stock->network_count);
    if (!tensor->is_matrix) return tensor_measure(tensor, err);
    uint64_t columns = column_count(item, tensor);
    return matrix_layout_init(&tensor->layout, keeps ? encoding_of_floats(tensor->type->codes) : item->scheme.encoding,
                              tensor->shape.elements / tensor->slices / columns, columns, err) &&
           tensor_measure(tensor, err);
}

static bool refuse_unmatched(const inventory *stock, const rule *unmatched, qerror *err) {
    nearest_name nearest = {.wanted = unmatched->name + (unmatched->regex ? strlen("re:") : 0)};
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
        if (!find_rule(rules, item, &named, err) || !choose_scheme(item, named, fallback, err)) return false;
        if (has_no_known_input(stock, i)) item->scheme.awq = false;
        if (!lay_out(stock, i, err)) return fail_in(err, "tensor %s", item->source->name);
        if (named && (item->role != ROLE_PLAIN || named->scheme.method == METHOD_KEEP))
            has_decided[named - rules->rules] = true;
    }
    for (size_t i = 0; i < rules->count; i++)
        if (!has_decided[i] && !check_rule_matches(stock, &rules->rules[i], err)) return false;
    return true;
}

cJSON *plan_to_map(const inventory *stock) {
    cJSON *map = must(cJSON_CreateObject());
    for (size_t i = 0; i < stock->count; i++)
        if (stock->items[i].role != ROLE_PLAIN)
            cJSON_AddStringToObject(map, stock->items[i].names.spellings[0], stock->tensors[i].scheme);
    return map;
}
