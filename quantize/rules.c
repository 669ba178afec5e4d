#include "quantize/rules.h"

#include "quantize/scheme_aliases.h"
#include "quantize/torchao_config.h"

#include <fnmatch.h>
#include <string.h>

#define DEFAULT_KEY "_default"

static bool check_fields(const cJSON *object, const char *const *known, qerror *err) {
    const char *duplicate = json_duplicate_key(object);
    if (duplicate) return fail(err, "the field \"%s\" is given twice", duplicate);
    const cJSON *field;
    cJSON_ArrayForEach(field, object) {
        nearest_name nearest = {.wanted = field->string};
        for (const char *const *name = known; *name; name++)
            nearest_name_offer(&nearest, *name);
        if (strcmp(nearest.best, field->string) != 0)
            return fail(err, "unknown field \"%s\"; did you mean \"%s\"?", field->string, nearest.best);
    }
    return true;
}

static bool read_quanto_entry(const cJSON *entry, scheme *out, qerror *err) {
    static const char *const types[] = {"none", "qint8", "qint4", "qint2", "qfloat8", "qfloat8_e4m3fn"};
    int type, activations;
    return check_fields(entry, (const char *const[]){"weights", "activations", NULL}, err) &&
           json_need_choice(entry, "weights", types, COUNT_OF(types), &type, err) &&
           (!json_member(entry, "activations") ||
            json_need_choice(entry, "activations", types, 1, &activations, err)) &&
           scheme_parse(types[type], out, err);
}

static bool read_own_entry(const cJSON *entry, scheme *out, qerror *err) {
    const char *name = "";
    uint32_t group = 0;
    bool hqq = false, double_quant = false, rotates = false;
    return check_fields(entry,
                        (const char *const[]){"scheme", "group_size", "hqq", "double_quant", "rotate", "weights", NULL},
                        err) &&
           json_need_text(entry, "scheme", &name, err) && scheme_parse(name, out, err) &&
           json_get_u32(entry, "group_size", 1, UINT32_MAX, &group, err) && json_get_bool(entry, "hqq", &hqq, err) &&
           json_get_bool(entry, "double_quant", &double_quant, err) && (!group || scheme_set_group(out, group, err)) &&
           (!json_member(entry, "hqq") || scheme_set_hqq(out, hqq, err)) &&
           (!json_member(entry, "double_quant") || scheme_set_double_quant(out, double_quant, err)) &&
           json_get_bool(entry, "rotate", &rotates, err) &&
           (!json_member(entry, "rotate") || scheme_set_rotation(out, rotates, err));
}

static bool read_scheme(const cJSON *value, scheme *out, qerror *err) {
    *out = (scheme){0};
    if (cJSON_IsNull(value)) return true;
    if (cJSON_IsString(value)) return scheme_parse(value->valuestring, out, err);
    if (!cJSON_IsObject(value)) return fail(err, "expected a scheme's name, an object or null");
    return cJSON_HasObjectItem(value, "weights") ? read_quanto_entry(value, out, err) : read_own_entry(value, out, err);
}

static void remember_alias(rule_set *set, const cJSON *value) {
    const char *name = cJSON_IsString(value) ? value->valuestring : json_text(value, "scheme");
    for (size_t i = 0; name && i < set->alias_count; i++)
        if (strcmp(set->aliases[i], name) == 0) return;
    if (name && set->alias_count < COUNT_OF(set->aliases) && scheme_is_alias(name))
        set->aliases[set->alias_count++] = arena_format(&set->memory, "%s", name);
}

static bool read_rule(rule_set *set, const cJSON *entry, qerror *err) {
    remember_alias(set, entry);
    if (strcmp(entry->string, DEFAULT_KEY) == 0) {
        set->has_default = true;
        return read_scheme(entry, &set->fallback, err);
    }
    rule *added = &set->rules[set->count++];
    added->name = arena_format(&set->memory, "%s", entry->string);
    bool is_regex = text_starts_with(added->name, REGEX_PREFIX);
    added->is_pattern = is_regex || strpbrk(added->name, "*?[");
    if (added->is_pattern && set->pattern_count == MAX_PATTERNS)
        return fail(err, "more than %d globs and regular expressions; name modules exactly", MAX_PATTERNS);
    if (added->is_pattern) set->patterns[set->pattern_count++] = added;
    if (is_regex) added->regex = name_regex_compile(added->name, MATCH_WHOLE_NAME, err);
    return (!is_regex || added->regex) && read_scheme(entry, &added->scheme, err);
}

static bool read_map(rule_set *set, const cJSON *map, qerror *err) {
    size_t count = (size_t)cJSON_GetArraySize(map);
    if (count > MAX_RULES) return fail(err, "more than %d rules", MAX_RULES);
    const char *duplicate = json_duplicate_key(map);
    if (duplicate) return fail(err, "duplicate key \"%s\"; keep one of the two rules", duplicate);
    set->rules = arena_alloc(&set->memory, count, sizeof(rule));
    set->patterns = arena_alloc(&set->memory, count, sizeof(rule *));
    const cJSON *entry;
    cJSON_ArrayForEach(entry, map) {
        if (!read_rule(set, entry, err)) return fail_in(err, "rule \"%s\"", entry->string);
    }
    name_index_build(&set->by_name, set->rules, set->count, sizeof(rule));
    return true;
}

bool rules_from_json(rule_set *set, const cJSON *map, qerror *err) {
    *set = (rule_set){0};
    if (!is_torchao_config(map)) return read_map(set, map, err);
    cJSON *translated = torchao_config_to_rules(map, err);
    bool ok = translated && read_map(set, translated, err);
    cJSON_Delete(translated);
    return ok;
}

bool rules_read(rule_set *set, const char *path, qerror *err) {
    *set = (rule_set){0};
    cJSON *map = json_read_object(path, err);
    bool ok = map && (rules_from_json(set, map, err) || fail_in(err, "%s", path));
    cJSON_Delete(map);
    return ok;
}

void rules_free(rule_set *set) {
    for (size_t i = 0; i < set->count; i++)
        name_regex_free(set->rules[i].regex);
    name_index_free(&set->by_name);
    arena_free(&set->memory);
}

bool rule_matches(const rule *candidate, const char *const *spellings, size_t count, bool *matches, qerror *err) {
    *matches = false;
    for (size_t i = 0; i < count && !*matches; i++) {
        if (!candidate->regex)
            *matches = strcmp(candidate->name, spellings[i]) == 0 ||
                       (candidate->is_pattern && fnmatch(candidate->name, spellings[i], 0) == 0);
        else if (!name_regex_match(candidate->regex, spellings[i], matches, err))
            return fail_in(err, "rule \"%s\"", candidate->name);
    }
    return true;
}

bool rules_find(const rule_set *set, const char *const *spellings, size_t count, const rule **found, qerror *err) {
    *found = NULL;
    for (size_t i = 0; i < count; i++) {
        const rule *exact = name_index_find(&set->by_name, spellings[i]);
        if (exact && *found && !scheme_equals(exact->scheme, (*found)->scheme))
            return fail(err, "the rules \"%s\" and \"%s\" name one module and differ; keep one", (*found)->name,
                        exact->name);
        if (exact) *found = exact;
    }
    for (size_t i = 0; i < set->pattern_count && !*found; i++) {
        bool matches;
        if (!rule_matches(set->patterns[i], spellings, count, &matches, err)) return false;
        if (matches) *found = set->patterns[i];
    }
    return true;
}
