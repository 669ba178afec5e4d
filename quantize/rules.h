/* A rules file: which scheme each module gets (docs/rules.md). */
#pragma once

#include "common/json.h"
#include "common/memory.h"
#include "common/name_index.h"
#include "quantize/name_regex.h"
#include "quantize/scheme.h"

enum { MAX_RULES = 1 << 18 };

typedef struct {
    const char *name; /* the key, as written */
    scheme scheme;
    bool is_pattern;
    name_regex *regex; /* NULL for an exact name or a glob */
} rule;

/* A zeroed rule_set has no rules. */
typedef struct {
    arena memory;
    rule *rules; /* in file order */
    size_t count;
    rule **patterns;
    size_t pattern_count;
    name_index by_name;
    bool has_default;
    scheme fallback;         /* "_default" */
    const char *aliases[16]; /* the first few names of other tools' schemes that the rules use */
    size_t alias_count;
} rule_set;

/* Reads our own rules, quanto's quantization_map.json or a torchao quantization_config. Free the set either way. */
bool rules_read(rule_set *set, const char *path, qerror *err);
bool rules_from_json(rule_set *set, const cJSON *map, qerror *err);
void rules_free(rule_set *set);

/* Fails if a regular expression needs too much work. */
bool rule_matches(const rule *candidate, const char *const *spellings, size_t count, bool *matches, qerror *err);

/* The rule for a module with these spellings: an exact name, else the first pattern, else NULL. */
bool rules_find(const rule_set *set, const char *const *spellings, size_t count, const rule **found, qerror *err);
