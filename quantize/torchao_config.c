#include "quantize/torchao_config.h"

#include "common/memory.h"
#include "common/text.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *class_name, *older_name;
    const char *scheme;        /* if it ends in a hyphen, the weights' bits follow */
    const char *input_mapping; /* the one "act_mapping_type" that it has, if any */
} config_class;

static const config_class configs[] = {
    {"Int4WeightOnlyConfig", "int4_weight_only", .scheme = "int4wo"},
    {"Int8WeightOnlyConfig", "int8_weight_only", .scheme = "int8wo"},
    {"Int8DynamicActivationInt8WeightConfig", "int8_dynamic_activation_int8_weight", "int8dq", "SYMMETRIC"},
    {"Float8WeightOnlyConfig", .scheme = "float8wo"},
    {"Float8DynamicActivationFloat8WeightConfig", .scheme = "float8dq-row"},
    {"IntxWeightOnlyConfig", .scheme = "intx-"},
    {"Int8DynamicActivationIntxWeightConfig", .scheme = "intxdq-", "ASYMMETRIC"},
};

bool is_torchao_config(const cJSON *value) {
    return json_member(value, "quantization_config") || json_member(value, "quant_type") ||
           json_member(value, "quant_method") || json_member(value, "_type");
}

static bool text_is(const char *text, const char *expected) {
    return text && strcmp(text, expected) == 0;
}

/* An enum's or a dtype's value. */
static const char *choice_of(const cJSON *options, const char *key) {
    return json_text(json_member(options, key), "_data");
}

static bool check_choice(const cJSON *options, const char *key, const char *expected, qerror *err) {
    const char *given = choice_of(options, key);
    return !given || text_is(given, expected) || fail(err, "the %s %s is not implemented", key, given);
}

/* A pair has the inputs' and then the weights'. */
static const cJSON *granularity_of(const cJSON *options) {
    const cJSON *given = json_member(options, "granularity");
    if (cJSON_IsArray(given)) return cJSON_GetArrayItem(given, 1);
    return given ? given : json_member(options, "weight_granularity");
}

/* Options that choose a kernel or a memory layout mean nothing here; those read below change the weights. */
static bool add_options(cJSON *entry, const cJSON *options, qerror *err) {
    const cJSON *granularity = granularity_of(options);
    const char *kind = json_text(granularity, "_type");
    bool is_by_row = text_is(kind, "PerRow") || text_is(kind, "PerAxis") ||
                     (text_is(kind, "PerTensor") && text_starts_with(json_text(entry, "scheme"), "float8"));
    if (granularity && !is_by_row && !text_is(kind, "PerGroup"))
        return fail(err, "the granularity %s is not implemented", kind ? kind : "given");
    const char *layout = json_text(json_member(options, "layout"), "_type");
    if (layout && strstr(layout, "Sparse")) return fail(err, "the layout %s is not implemented", layout);

    uint32_t group = 0;
    bool hqq = text_is(choice_of(options, "int4_choose_qparams_algorithm"), "HQQ") ||
               text_is(json_text(options, "int4_choose_qparams_algorithm"), "hqq");
    if (!json_get_u32(options, "group_size", 1, UINT32_MAX, &group, err) ||
        !json_get_u32(json_member(granularity, "_data"), "group_size", 1, UINT32_MAX, &group, err) ||
        (!hqq && !json_get_bool(options, "use_hqq", &hqq, err)))
        return false;
    if (group) cJSON_AddNumberToObject(entry, "group_size", group);
    if (hqq) cJSON_AddTrueToObject(entry, "hqq");
    return true;
}

static bool add_awq_rule(cJSON *rules, const char *key, const cJSON *base, qerror *err) {
    if (!text_is(json_text(base, "_type"), "Int4WeightOnlyConfig"))
        return fail(err, "torchao's AWQConfig is implemented only on top of Int4WeightOnlyConfig");
    cJSON *entry = must(cJSON_AddObjectToObject(rules, key));
    cJSON_AddStringToObject(entry, "scheme", "awq-uint4");
    return add_options(entry, json_member(base, "_data"), err);
}

static bool name_intx(const config_class *config, const cJSON *options, short_text *name, qerror *err) {
    const char *type = choice_of(options, "weight_dtype"),
               *key = config->input_mapping ? "weight_mapping_type" : "mapping_type";
    bool is_asymmetric = text_is(choice_of(options, key), "ASYMMETRIC");
    if (!type) type = "int8";
    if (!text_starts_with(type, "int") || strlen(type) != strlen("int8"))
        return fail(err, "the weight_dtype %s is not implemented", type);
    snprintf(name->text, sizeof name->text, "%s%c%s",
             is_asymmetric && !config->input_mapping ? "uintx-" : config->scheme, type[strlen("int")],
             is_asymmetric && config->input_mapping ? "-asym" : "");
    return (is_asymmetric || check_choice(options, key, "SYMMETRIC", err)) &&
           check_choice(options, "intx_choose_qparams_algorithm", "AFFINE", err);
}

static bool name_scheme(const config_class *config, const cJSON *options, short_text *name, qerror *err) {
    bool decodes_in_floats = false, narrows = false;
    if (!json_get_bool(options, "weight_only_decode", &decodes_in_floats, err) ||
        !json_get_bool(options, "reduce_range", &narrows, err) ||
        !check_choice(options, "act_mapping_type", config->input_mapping ? config->input_mapping : "", err))
        return false;
    if (narrows || json_member(options, "activation_value_lb") || json_member(options, "activation_value_ub"))
        return fail(err, "a narrowed range of activations is not implemented");
    if (text_ends_with(config->scheme, "-")) return name_intx(config, options, name, err);
    snprintf(name->text, sizeof name->text, "%s%s", config->scheme, decodes_in_floats ? "_prefill_wo_decode" : "");
    return check_choice(options, "weight_dtype", "float8_e4m3fn", err) &&
           check_choice(options, "activation_dtype", "float8_e4m3fn", err);
}

static bool add_rule(cJSON *rules, const char *key, const char *type, const cJSON *options, qerror *err) {
    if (text_is(type, "AWQConfig")) return add_awq_rule(rules, key, json_member(options, "base_config"), err);
    for (const config_class *config = configs; config < configs + COUNT_OF(configs); config++) {
        if (!text_is(type, config->class_name) && !(config->older_name && text_is(type, config->older_name))) continue;
        short_text name;
        if (!name_scheme(config, options, &name, err)) return false;
        cJSON *entry = must(cJSON_AddObjectToObject(rules, key));
        cJSON_AddStringToObject(entry, "scheme", name.text);
        return add_options(entry, options, err);
    }
    return fail(err, "torchao's %s is not implemented", type ? type : "config without a \"_type\"");
}

static bool add_config(cJSON *rules, const cJSON *config, qerror *err) {
    const cJSON *data = json_member(config, "_data"), *map = json_member(data, "fqn_to_config"), *entry;
    if (!map || !map->child) map = json_member(data, "module_fqn_to_config");
    if (!cJSON_IsObject(map)) return add_rule(rules, "_default", json_text(config, "_type"), data, err);
    cJSON_ArrayForEach(entry, map) {
        if (cJSON_IsNull(entry))
            cJSON_AddNullToObject(rules, entry->string);
        else if (!add_rule(rules, entry->string, json_text(entry, "_type"), json_member(entry, "_data"), err))
            return fail_in(err, "rule \"%s\"", entry->string);
    }
    return true;
}

/* An entry names a module or one of its parents, by the whole name or by its end. */
static bool add_exceptions(cJSON *rules, const cJSON *modules, qerror *err) {
    const cJSON *name;
    if (modules && !cJSON_IsArray(modules)) return fail(err, "\"modules_to_not_convert\" must be a list of names");
    cJSON_ArrayForEach(name, modules) {
        if (!cJSON_IsString(name)) return fail(err, "\"modules_to_not_convert\" must be a list of names");
        char *key = must_format("re:(.*\\.)?(%s)(\\..*)?", name->valuestring);
        cJSON_AddNullToObject(rules, key);
        free(key);
    }
    return true;
}

static bool translate(cJSON *rules, const cJSON *value, qerror *err) {
    const cJSON *inner = json_member(value, "quantization_config"), *config = inner ? inner : value;
    const char *library = json_text(config, "quant_method");
    if (library && !text_is(library, "torchao"))
        return fail(err, "a quantization_config of %s cannot serve as rules; one of torchao can", library);
    if (!add_exceptions(rules, json_member(config, "modules_to_not_convert"), err)) return false;
    const cJSON *type = json_member(config, "quant_type");
    if (cJSON_IsString(type))
        return add_rule(rules, "_default", type->valuestring, json_member(config, "quant_type_kwargs"), err);
    return add_config(rules, type ? json_member(type, "default") : config, err);
}

cJSON *torchao_config_to_rules(const cJSON *value, qerror *err) {
    cJSON *rules = must(cJSON_CreateObject());
    if (translate(rules, value, err)) return rules;
    cJSON_Delete(rules);
    return NULL;
}
