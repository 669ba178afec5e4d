#include "quantize/scheme.h"

#include "common/memory.h"
#include "format/foreign.h"
#include "quantize/scheme_aliases.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

enum {
    INT4_GROUP = 128,
    NF4_GROUP = 64,
    CODEBOOK_GROUP = 32,
    /* Narrow models pack more into each channel of their head: 6 bits cost gpt2 more KL than its 4-bit layers do. */
    MIN_WIDTH_FOR_6_BITS = 2048,
    EMBEDDING_GROUP = 64, /* of embed-int8wo */
};

typedef enum { NO_GROUPS, OWN_GROUPS, GROUPS_OR_ROWS } grouping;

/* The schemes whose names are `stem`, the bits if there is a choice, the group, and `suffix`. */
typedef struct {
    const char *stem;
    scheme first; /* with the fewest bits, and the group that a name may leave out */
    uint32_t max_bits;
    grouping groups;
    const char *suffix; /* or NULL */
} menu_entry;

#define UNIFORM(bits, kind, ...) .encoding = {CODES_UNIFORM, bits, .scales = (kind), __VA_ARGS__}
#define MINIFLOAT(bits, ...) .encoding = {CODES_MINIFLOAT, bits, .scales = SCALES_BF16, __VA_ARGS__}
#define TABLE(scales) .encoding = {CODES_TABLE, TABLE_BITS, scales, .group = NF4_GROUP}
#define CODEBOOK .encoding = {CODES_CODEBOOK, MIN_CODEBOOK_BITS, SCALES_BF16_SHIFT, .group = CODEBOOK_GROUP}

/* A scheme that two entries have takes its name from the first. */
static const menu_entry menu[] = {
    {"none", .first = {0}},
    {"bf16", .first = {METHOD_CAST, .encoding = {CODES_BF16, .bits = 16}}},
    {"f16", .first = {METHOD_CAST, .encoding = {CODES_F16, .bits = 16}}},
    {"codebook-", .first = {METHOD_CODEBOOK, CODEBOOK}, 8, OWN_GROUPS},
    {"gptq-codebook-", .first = {METHOD_CODEBOOK, CODEBOOK, .gptq = true}, 8, OWN_GROUPS},
    {"int8wo", .first = {METHOD_SYMMETRIC, UNIFORM(8, SCALES_BF16)}, .groups = GROUPS_OR_ROWS},
    {"embed-int8wo", .first = {METHOD_SYMMETRIC, UNIFORM(8, SCALES_BF16), .covers_vocabulary = true}},
    {"intx-", .first = {METHOD_SYMMETRIC, UNIFORM(1, SCALES_BF16)}, 8, GROUPS_OR_ROWS},
    {"int4wo", .first = {METHOD_MIN_MAX, UNIFORM(4, SCALES_BF16_OFFSET, INT4_GROUP)}, .groups = OWN_GROUPS},
    {"int4wo", .first = {METHOD_HQQ, UNIFORM(4, SCALES_BF16_OFFSET, INT4_GROUP)}, .groups = OWN_GROUPS, "-hqq"},
    {"uintx-", .first = {METHOD_MIN_MAX, UNIFORM(1, SCALES_F24_ZERO)}, 8, GROUPS_OR_ROWS},
    {"uintx-", .first = {METHOD_HQQ, UNIFORM(1, SCALES_BF16_OFFSET)}, 8, OWN_GROUPS, "-hqq"},
    {"awq-uint", .first = {METHOD_MIN_MAX, UNIFORM(1, SCALES_F24_ZERO, INT4_GROUP), .awq = true}, 8, OWN_GROUPS},
    {"awq-uint", .first = {METHOD_HQQ, UNIFORM(1, SCALES_BF16_OFFSET, INT4_GROUP), .awq = true}, 8, OWN_GROUPS, "-hqq"},
    {"gptq-", .first = {METHOD_MIN_MAX, UNIFORM(1, SCALES_F24_ZERO, INT4_GROUP), .gptq = true}, 8, OWN_GROUPS},
    {"qint2", .first = {METHOD_QUANTO, UNIFORM(2, SCALES_BF16_OFFSET)}},
    {"qint4", .first = {METHOD_QUANTO, UNIFORM(4, SCALES_BF16_OFFSET)}},
    {"nf4", .first = {METHOD_NF4, TABLE(SCALES_NESTED)}, .groups = OWN_GROUPS},
    {"nf4", .first = {METHOD_NF4, TABLE(SCALES_F32)}, .groups = OWN_GROUPS, "-single"},
    {"fp4", .first = {METHOD_FP4, TABLE(SCALES_NESTED)}, .groups = OWN_GROUPS},
    {"fp4", .first = {METHOD_FP4, TABLE(SCALES_F32)}, .groups = OWN_GROUPS, "-single"},
    {"fp6", .first = {METHOD_MINIFLOAT, MINIFLOAT(6)}},
    {"float8wo", .first = {METHOD_MINIFLOAT, MINIFLOAT(8)}},
    {"float8dq-row", .first = {METHOD_MINIFLOAT, MINIFLOAT(8, .inputs = INPUTS_FLOAT8)}},
    {"llm-int8", .first = {METHOD_SYMMETRIC, UNIFORM(8, SCALES_BF16, .inputs = INPUTS_INT8_OUTLIERS)}},
    {"int8dq", .first = {METHOD_SYMMETRIC, UNIFORM(8, SCALES_BF16, .inputs = INPUTS_INT8)}},
    {"int8dq_prefill_wo_decode", .first = {METHOD_SYMMETRIC, UNIFORM(8, SCALES_BF16, .inputs = INPUTS_INT8_PROMPT)}},
    {"int4dq-8", .first = {METHOD_SYMMETRIC, UNIFORM(4, SCALES_BF16, .inputs = INPUTS_INT8)}},
    {"marlin_qqq", .first = {METHOD_SYMMETRIC, UNIFORM(4, SCALES_BF16, INT4_GROUP, .inputs = INPUTS_INT8)},
     .groups = OWN_GROUPS},
    {"intxdq-", .first = {METHOD_SYMMETRIC, UNIFORM(1, SCALES_BF16, .inputs = INPUTS_INT8_ASYMMETRIC)}, 8,
     GROUPS_OR_ROWS},
    {"intxdq-", .first = {METHOD_MIN_MAX, UNIFORM(1, SCALES_F24_ZERO, .inputs = INPUTS_INT8_ASYMMETRIC)}, 8,
     GROUPS_OR_ROWS, "-asym"},
};

static const uint32_t group_sizes[] = {0, 32, 64, 128, 256};

static scheme resized(scheme base, uint32_t bits, uint32_t group) {
    base.encoding.bits = bits;
    base.encoding.group = group;
    /* From six bits on, the format's levels are evenly spaced. */
    if (base.method == METHOD_CODEBOOK)
        base.encoding.codes = bits <= MAX_CODEBOOK_BITS ? CODES_CODEBOOK : CODES_UNIFORM;
    return base;
}

scheme scheme_codebook(uint32_t bits, uint32_t group) {
    return resized((scheme){METHOD_CODEBOOK, CODEBOOK}, bits, group);
}

static uint32_t most_bits(const menu_entry *entry) {
    return MAX_OF(entry->max_bits, entry->first.encoding.bits);
}

static bool has_group(const menu_entry *entry, uint32_t group) {
    return group ? entry->groups != NO_GROUPS : entry->groups != OWN_GROUPS;
}

static bool entry_has(const menu_entry *entry, scheme chosen) {
    encoding stored = chosen.encoding;
    scheme own = resized(entry->first, stored.bits, stored.group);
    own.encoding.rotated = stored.rotated;
    own.encoding.column_scales = stored.column_scales;
    return own.method == chosen.method && own.awq == chosen.awq && own.gptq == chosen.gptq &&
           own.covers_vocabulary == chosen.covers_vocabulary && encoding_equals(own.encoding, stored) &&
           stored.bits >= entry->first.encoding.bits && stored.bits <= most_bits(entry) &&
           has_group(entry, stored.group);
}

/* NULL if no name stands for the scheme. */
static const menu_entry *entry_of(scheme chosen) {
    for (const menu_entry *entry = menu; entry < menu + COUNT_OF(menu); entry++)
        if (entry_has(entry, chosen)) return entry;
    return NULL;
}

/* `short_form` leaves out a group that is the entry's default. */
static short_text spell(const menu_entry *entry, encoding stored, bool short_form) {
    char bits[] = {(char)(entry->max_bits ? '0' + stored.bits : 0), 0}, group[12] = "";
    if (stored.group && !(short_form && stored.group == entry->first.encoding.group))
        snprintf(group, sizeof group, "-%" PRIu32, stored.group);
    const char *const parts[] = {entry->stem, bits, group, entry->suffix ? entry->suffix : "",
                                 stored.rotated ? ROTATED : ""};
    short_text name = {""};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        strncat(name.text, parts[i], sizeof name.text - 1 - strlen(name.text));
    return name;
}

short_text scheme_name(scheme chosen) {
    const menu_entry *entry = chosen.method == METHOD_KEEP ? menu : entry_of(chosen);
    assert(entry);
    return spell(entry, chosen.method == METHOD_KEEP ? (encoding){0} : chosen.encoding,
                 chosen.encoding.codes == CODES_TABLE);
}

/* Goes through the entry's spellings. `nearest`, unless it is NULL, is offered each, with `names` to keep them in. */
static bool find_in_entry(const menu_entry *entry, const char *name, scheme *out, nearest_name *nearest, arena *names) {
    for (uint32_t bits = entry->first.encoding.bits; bits <= most_bits(entry); bits++)
        for (size_t i = 0; i < 2 * COUNT_OF(group_sizes); i++) {
            if (!has_group(entry, group_sizes[i / 2])) continue;
            *out = resized(entry->first, bits, group_sizes[i / 2]);
            short_text spelling = spell(entry, out->encoding, i % 2);
            if (strcmp(spelling.text, name) == 0) return true;
            if (nearest) nearest_name_offer(nearest, arena_format(names, "%s", spelling.text));
        }
    return false;
}

static bool find_in_menu(const char *name, scheme *out) {
    for (const menu_entry *entry = menu; entry < menu + COUNT_OF(menu); entry++)
        if (text_starts_with(name, entry->stem) && find_in_entry(entry, name, out, NULL, NULL)) return true;
    return false;
}

static bool refuse_unknown(const char *name, const char *wanted, bool rotated, qerror *err) {
    arena names = {0};
    nearest_name nearest = {.wanted = wanted};
    for (const menu_entry *entry = menu; entry < menu + COUNT_OF(menu); entry++)
        find_in_entry(entry, wanted, &(scheme){0}, &nearest, &names);
    fail(err, "unknown scheme \"%s\"; did you mean \"%s%s\"?", name, nearest.best, rotated ? ROTATED : "");
    arena_free(&names);
    return false;
}

bool scheme_parse(const char *name, scheme *out, qerror *err) {
    arena memory = {0};
    bool rotated = scheme_asks_for_rotation(name);
    const char *ours = scheme_alias_resolve(name, &memory, err);
    bool ok = ours && (find_in_menu(ours, out) ? scheme_set_rotation(out, rotated, err)
                                               : refuse_unknown(name, ours, rotated, err));
    arena_free(&memory);
    return ok;
}

bool scheme_equals(scheme a, scheme b) {
    return strcmp(scheme_name(a).text, scheme_name(b).text) == 0;
}

bool scheme_set_group(scheme *chosen, uint32_t group, qerror *err) {
    scheme grouped = resized(*chosen, chosen->encoding.bits, group);
    if (!entry_of(grouped)) return fail(err, "%s has no choice of groups", scheme_name(*chosen).text);
    *chosen = grouped;
    for (size_t i = 1; i < COUNT_OF(group_sizes); i++)
        if (group_sizes[i] == group) return true;
    return fail(err, "the group size must be 32, 64, 128 or 256, not %" PRIu32, group);
}

bool scheme_set_hqq(scheme *chosen, bool hqq, qerror *err) {
    scheme changed = *chosen;
    changed.method = hqq ? METHOD_HQQ : METHOD_MIN_MAX;
    if (hqq) changed.encoding.scales = SCALES_BF16_OFFSET;
    if (!hqq && !entry_of(changed)) changed.encoding.scales = SCALES_F24_ZERO;
    if ((chosen->method != METHOD_MIN_MAX && chosen->method != METHOD_HQQ) || chosen->gptq || !entry_of(changed))
        return fail(err, "HQQ goes with int4wo, uintx in groups and awq, not with %s", scheme_name(*chosen).text);
    *chosen = changed;
    return true;
}

bool scheme_set_double_quant(scheme *chosen, bool double_quant, qerror *err) {
    if (chosen->encoding.codes != CODES_TABLE)
        return fail(err, "double quantization goes with nf4 and fp4, not with %s", scheme_name(*chosen).text);
    chosen->encoding.scales = double_quant ? SCALES_NESTED : SCALES_F32;
    return true;
}

bool scheme_can_rotate(scheme chosen) {
    return !encoding_is_float(chosen.encoding) && !chosen.awq;
}

bool scheme_set_rotation(scheme *chosen, bool rotated, qerror *err) {
    if (rotated && !scheme_can_rotate(*chosen))
        return fail(err, "rotation does not go with %s, but with any quantized scheme other than AWQ",
                    scheme_name(*chosen).text);
    chosen->encoding.rotated = rotated;
    return true;
}

encoding scheme_encoding(scheme chosen, uint64_t columns) {
    if (chosen.method == METHOD_QUANTO) chosen.encoding.group = quanto_group(columns);
    return chosen.encoding;
}

scheme scheme_for_vocabulary(scheme body, uint32_t width) {
    const scheme with_zero = {METHOD_MIN_MAX, UNIFORM(8, SCALES_F24_ZERO)};
    if (encoding_is_float(body.encoding) || body.is_open) return body;
    if (body.covers_vocabulary) return (scheme){METHOD_SYMMETRIC, UNIFORM(8, SCALES_BF16, EMBEDDING_GROUP)};
    return body.encoding.bits <= 4 && width >= MIN_WIDTH_FOR_6_BITS ? resized(with_zero, 6, 128)
                                                                    : resized(with_zero, 8, 64);
}
