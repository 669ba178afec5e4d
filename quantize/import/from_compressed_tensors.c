/* compressed-tensors' layouts for integers and FP8. Its config has groups of settings, each with its targets. */
#include "quantize/import/importer.h"
#include "quantize/name_regex.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FORMATS "pack-quantized, int-quantized, float-quantized, naive-quantized, mixed-precision"

typedef struct {
    uint32_t bits, band, group;
    bool is_float, is_symmetric, has_group_index;
    input_kind inputs;
} group_settings;

typedef struct {
    const char *text;
    name_regex *regex; /* NULL for the name of a module or a class */
    group_settings settings;
} target;

typedef struct {
    target *items;
    size_t count, capacity;
} target_list;

typedef struct {
    target_list names, patterns;
    name_index by_name;
    size_t groups;
    group_settings last_group;
} target_set;

static bool says(const cJSON *object, const char *key, const char *text) {
    return json_text(object, key) && strcasecmp(json_text(object, key), text) == 0;
}

static bool read_weight_settings(importer *self, const cJSON *weights, group_settings *out) {
    *out = (group_settings){.bits = 8,
                            .is_float = says(weights, "type", "float"),
                            .is_symmetric = !cJSON_IsFalse(json_member(weights, "symmetric"))};
    out->has_group_index = says(weights, "actorder", "group") || says(weights, "actorder", "dynamic") ||
                           cJSON_IsTrue(json_member(weights, "actorder"));
    if (!check_setting(self, weights, "type", "int, float") ||
        !check_setting(self, weights, "strategy", "tensor, channel, group, block") ||
        !get_size_setting(self, weights, "num_bits", &out->bits) ||
        !get_size_setting(self, weights, "group_size", &out->group))
        return false;
    if (!out->bits || out->bits > 8 || (out->is_float && out->bits != 8))
        return refuse_setting(self, "num_bits", json_member(weights, "num_bits"), "1 to 8, and 8 for floats");
    out->band = json_member(weights, "strategy") ? !says(weights, "strategy", "tensor")
                                                 : json_member(weights, "group_size") != NULL;
    return get_block_setting(self, weights, "block_structure", &out->band, &out->group);
}

/* INPUTS_FLOAT unless they are rounded in one of our ways. */
static input_kind inputs_of(const cJSON *activations) {
    const cJSON *bits = json_member(activations, "num_bits");
    bool is_symmetric = !cJSON_IsFalse(json_member(activations, "symmetric"));
    if (!cJSON_IsTrue(json_member(activations, "dynamic")) || !says(activations, "strategy", "token") ||
        (bits && cJSON_GetNumberValue(bits) != 8))
        return INPUTS_FLOAT;
    if (says(activations, "type", "float")) return is_symmetric ? INPUTS_FLOAT8 : INPUTS_FLOAT;
    return is_symmetric ? INPUTS_INT8 : INPUTS_INT8_ASYMMETRIC;
}

static bool add_target(importer *self, const cJSON *name, group_settings settings, target_set *all) {
    if (!cJSON_IsString(name)) return refuse_setting(self, "targets", name, "names");
    target added = {name->valuestring, NULL, settings};
    target_list *targets = text_starts_with(added.text, REGEX_PREFIX) ? &all->patterns : &all->names;
    if (targets == &all->patterns) {
        if (targets->count == MAX_PATTERNS)
            return fail(self->err, "%s has more than %d regular expressions", self->where, MAX_PATTERNS);
        added.regex = name_regex_compile(added.text, MATCH_START_OF_NAME, self->err);
        if (!added.regex) return fail_in(self->err, "%s: the target \"%s\"", self->where, added.text);
    }
    targets->items = must_reserve(targets->items, &targets->capacity, targets->count + 1, sizeof added);
    targets->items[targets->count++] = added;
    return true;
}

static bool read_group(importer *self, const cJSON *group, target_set *targets) {
    const cJSON *weights = json_member(group, "weights"), *activations = json_member(group, "input_activations"), *name;
    if (!cJSON_IsObject(group)) return refuse_setting(self, "config_groups", group, "a scheme that is spelled out");
    if ((activations && (!weights || inputs_of(activations) == INPUTS_FLOAT)) ||
        json_member(group, "output_activations"))
        self->source->omits_activations = true;
    if (!weights) return true;
    group_settings settings;
    if (!check_setting(self, group, "format", FORMATS) || !read_weight_settings(self, weights, &settings)) return false;
    settings.inputs = inputs_of(activations);
    targets->groups++;
    targets->last_group = settings;
    cJSON_ArrayForEach(name, json_member(group, "targets")) {
        if (!add_target(self, name, settings, targets)) return false;
    }
    return true;
}

/* As in the library: the module's name, else the first regular expression in the alphabet, else the module's class. */
static bool find_settings(importer *self, const target_set *targets, const group_settings **settings) {
    const char *module = self->module,
               *kind = strstr(module, "embed_tokens") || strstr(module, "wte") ? "Embedding" : "Linear";
    const target *found = name_index_find(&targets->by_name, module), *by_regex = NULL;
    for (size_t i = 0; !found && i < targets->patterns.count; i++) {
        const target *candidate = &targets->patterns.items[i];
        bool is_match;
        if (!name_regex_match(candidate->regex, module, &is_match, self->err))
            return fail_in(self->err, "%s: the target \"%s\"", self->where, candidate->text);
        if (is_match && (!by_regex || strcmp(candidate->text, by_regex->text) <= 0)) by_regex = candidate;
    }
    if (!found) found = by_regex ? by_regex : name_index_find(&targets->by_name, kind);
    /* Targets spell names as transformers loads them, which need not be as it saves them. */
    *settings = found ? &found->settings : targets->groups == 1 ? &targets->last_group : NULL;
    return *settings || fail(self->err, "%s is quantized, but no group in %s has it as a target", module, self->where);
}

static bool read_shape(importer *self, coded_weight *weight) {
    const source_tensor *shape = peek_part(self, ".weight_shape");
    const char *type = shape && shape->type == dtype_named("I32") ? "I32" : "I64";
    uint64_t rows = 0, columns = 0;
    return need_part(self, ".weight_shape", type, &shape) && check_elements(self, shape, 2) &&
           source_read(shape, 0, &rows, shape->type->bytes, self->err) &&
           source_read(shape, shape->type->bytes, &columns, shape->type->bytes, self->err) &&
           weight_set_shape(self, weight, rows, columns);
}

static bool read_packed_codes(importer *self, const group_settings *settings, coded_weight *weight) {
    packed_codes *codes = &weight->codes;
    weight->kind = CODES_UNIFORM;
    *codes = (packed_codes){.packing = PACKED_ROWS, .bits = settings->bits};
    if (settings->is_float) return fail(self->err, "%s has packed floats, which are not implemented", self->module);
    return need_part(self, ".weight_packed", "I32", &codes->tensor) && check_is_matrix(self, codes->tensor) &&
           read_shape(self, weight) &&
           check_shape(self, codes->tensor,
                       (tensor_shape){2, {codes->rows, DIV_UP(codes->columns * codes->bits, 32)}, 0});
}

static bool read_byte_codes(importer *self, const group_settings *settings, coded_weight *weight) {
    const source_tensor *codes;
    return need_part(self, ".weight", settings->is_float ? "F8_E4M3" : "I8", &codes) &&
           weight_set_byte_codes(self, weight, codes, settings->bits);
}

static bool read_zeros(importer *self, const group_settings *settings, coded_weight *weight) {
    const char *ending = ".weight_zero_point";
    const source_tensor *zeros = take_part(self, ending);
    if (!settings->is_symmetric && !need_part(self, ending, NULL, &zeros)) return false;
    if (!zeros || zeros->type != dtype_named("I32") || settings->is_float || weight->band != 1)
        return weight_set_byte_zeros(self, weight, ending);
    uint32_t rows = weight->codes.rows, groups = coded_groups(weight);
    weight->zeros = (packed_codes){zeros, PACKED_ROWS_ABREAST, settings->bits, groups, rows};
    weight->zeros_are_transposed = true;
    return check_shape(self, zeros, (tensor_shape){2, {DIV_UP(rows * settings->bits, 32), groups}, 0});
}

static bool read_module(importer *self, const void *targets) {
    const group_settings *settings;
    if (!find_settings(self, targets, &settings)) return false;
    const source_tensor *index;
    if (settings->has_group_index && !need_part(self, ".weight_g_idx", "I32", &index)) return false;
    coded_weight weight = {"ct", .inputs = settings->inputs};
    return (peek_part(self, ".weight_packed") ? read_packed_codes : read_byte_codes)(self, settings, &weight) &&
           weight_set_scales(self, &weight, ".weight_scale", settings->band, settings->group) &&
           read_zeros(self, settings, &weight) && weight_set_group_index(self, &weight, ".weight_g_idx") &&
           weight_hand_in(self, &weight);
}

static bool read_unpacked_module(importer *self, const void *targets) {
    return peek_part(self, ".weight")->type->bytes > 1 || read_module(self, targets);
}

/* Transforms act on the activations too, and sparse formats store no matrix. */
static bool check_extras(importer *self) {
    const cJSON *transforms = json_member(self->config, "transform_config");
    return (!cJSON_GetArraySize(transforms) || refuse_setting(self, "transform_config", transforms, "none")) &&
           check_setting(self, json_member(self->config, "sparsity_config"), "format", "dense");
}

bool import_compressed_tensors(importer *self) {
    const cJSON *groups = json_member(self->config, "config_groups");
    target_set targets = {0};
    drop_activation_scales(self);
    if (json_member(self->config, "kv_cache_scheme")) self->source->omits_activations = true;
    bool ok = check_setting(self, self->config, "format", FORMATS) && check_extras(self) &&
              (cJSON_IsObject(groups) || refuse_setting(self, "config_groups", groups, "an object"));
    for (const cJSON *group = ok ? groups->child : NULL; ok && group; group = group->next)
        ok = read_group(self, group, &targets);
    name_index_build(&targets.by_name, targets.names.items, targets.names.count, sizeof(target));
    ok = ok && for_each_module(self, ".weight_packed", read_module, &targets) &&
         for_each_module(self, ".weight", read_unpacked_module, &targets);
    for (size_t i = 0; i < targets.patterns.count; i++)
        name_regex_free(targets.patterns.items[i].regex);
    name_index_free(&targets.by_name);
    free(targets.patterns.items);
    free(targets.names.items);
    return ok;
}
