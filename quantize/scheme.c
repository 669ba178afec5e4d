#include "quantize/scheme.h"

#include "common/memory.h"

#include <inttypes.h>
#include <string.h>

enum {
    INT4_GROUP = 128,
    NF4_GROUP = 64,
    /* Narrow models pack more into each channel of their head: 6 bits cost gpt2 more KL than its 4-bit layers do. */
    MIN_WIDTH_FOR_6_BITS = 2048,
    MAX_SCHEMES = 192,
};

static const uint32_t groups[] = {32, 64, 128, 256};

static scheme affine(method how, uint32_t bits, uint32_t group) {
    return (scheme){how, .encoding = {CODES_UNIFORM, bits, SCALES_BF16_OFFSET, .group = group}};
}

static scheme with_awq(scheme base) {
    base.awq = true;
    return base;
}

static scheme symmetric_int8(uint32_t group) {
    return (scheme){METHOD_SYMMETRIC, .encoding = {CODES_UNIFORM, 8, SCALES_BF16, .group = group}};
}

static scheme nf4(scale_kind scales, uint32_t group) {
    return (scheme){METHOD_NF4, .encoding = {CODES_TABLE, TABLE_BITS, scales, .group = group}};
}

/* `short_form` leaves out a group that is the scheme's default. */
static short_text spell(scheme chosen, bool short_form) {
    encoding stored = chosen.encoding;
    const char *suffix = chosen.method == METHOD_HQQ ? "-hqq" : stored.scales == SCALES_F32 ? "-single" : "";
    char base[12], group[12] = "";
    uint32_t default_group = 0;
    if (chosen.method == METHOD_KEEP || chosen.method == METHOD_CAST)
        snprintf(base, sizeof base, "%s", chosen.method == METHOD_KEEP ? "none" : code_kind_names[stored.codes]);
    else if (chosen.method == METHOD_SYMMETRIC)
        snprintf(base, sizeof base, "int8wo");
    else if (chosen.awq) {
        snprintf(base, sizeof base, "awq-uint%" PRIu32, stored.bits % 10);
        default_group = INT4_GROUP;
    } else if (chosen.method == METHOD_NF4 || stored.bits == 4) {
        snprintf(base, sizeof base, "%s", chosen.method == METHOD_NF4 ? "nf4" : "int4wo");
        default_group = chosen.method == METHOD_NF4 ? NF4_GROUP : INT4_GROUP;
    } else
        snprintf(base, sizeof base, "uintx-%" PRIu32, stored.bits % 10);
    if (stored.group && !(short_form && stored.group == default_group))
        snprintf(group, sizeof group, "-%" PRIu32, stored.group % 1000);
    short_text name;
    snprintf(name.text, sizeof name.text, "%.9s%.4s%s", base, group, suffix);
    return name;
}

short_text scheme_name(scheme chosen) {
    return spell(chosen, chosen.method == METHOD_NF4);
}

/* The menu is short, so parsing is a search through all of it, which also yields the nearest name. */
static size_t list_schemes(scheme *all) {
    size_t count = 0;
    all[count++] = (scheme){0};
    all[count++] = (scheme){METHOD_CAST, .encoding = encoding_of_floats(CODES_BF16)};
    all[count++] = (scheme){METHOD_CAST, .encoding = encoding_of_floats(CODES_F16)};
    all[count++] = symmetric_int8(0);
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        all[count++] = symmetric_int8(groups[i]);
        all[count++] = nf4(SCALES_NESTED, groups[i]);
        all[count++] = nf4(SCALES_F32, groups[i]);
        for (uint32_t bits = 1; bits <= 8; bits++) {
            all[count++] = affine(METHOD_MIN_MAX, bits, groups[i]);
            all[count++] = affine(METHOD_HQQ, bits, groups[i]);
            all[count++] = with_awq(affine(METHOD_MIN_MAX, bits, groups[i]));
            all[count++] = with_awq(affine(METHOD_HQQ, bits, groups[i]));
        }
    }
    return count;
}

bool scheme_parse(const char *name, scheme *out, qerror *err) {
    scheme all[MAX_SCHEMES];
    short_text spellings[2 * MAX_SCHEMES], synonym;
    nearest_name nearest = {.wanted = name};
    if (text_starts_with(name, "uintx-4-") && strlen(name) < sizeof synonym.text) {
        snprintf(synonym.text, sizeof synonym.text, "int4wo-%s", name + strlen("uintx-4-"));
        nearest.wanted = synonym.text;
    }
    size_t count = list_schemes(all);
    for (size_t i = 0; i < 2 * count; i++) {
        spellings[i] = spell(all[i / 2], i % 2);
        *out = all[i / 2];
        if (strcmp(spellings[i].text, nearest.wanted) == 0) return true;
    }
    for (size_t i = 0; i < 2 * count; i++)
        nearest_name_offer(&nearest, spellings[i].text);
    return fail(err, "unknown scheme \"%s\"; did you mean \"%s\"?", name, nearest.best);
}

bool scheme_equals(scheme a, scheme b) {
    return strcmp(scheme_name(a).text, scheme_name(b).text) == 0;
}

bool scheme_set_group(scheme *chosen, uint32_t group, qerror *err) {
    if (encoding_is_float(chosen->encoding)) return fail(err, "%s has no groups", scheme_name(*chosen).text);
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        if (groups[i] != group) continue;
        chosen->encoding.group = group;
        return true;
    }
    return fail(err, "the group size must be 32, 64, 128 or 256, not %" PRIu32, group);
}

bool scheme_set_hqq(scheme *chosen, bool hqq, qerror *err) {
    if (chosen->method != METHOD_MIN_MAX && chosen->method != METHOD_HQQ)
        return fail(err, "HQQ goes with int4wo, uintx and awq, not with %s", scheme_name(*chosen).text);
    chosen->method = hqq ? METHOD_HQQ : METHOD_MIN_MAX;
    return true;
}

bool scheme_set_double_quant(scheme *chosen, bool double_quant, qerror *err) {
    if (chosen->method != METHOD_NF4)
        return fail(err, "double quantization goes with nf4, not with %s", scheme_name(*chosen).text);
    chosen->encoding.scales = double_quant ? SCALES_NESTED : SCALES_F32;
    return true;
}

scheme scheme_for_vocabulary(scheme body, uint32_t width) {
    if (encoding_is_float(body.encoding)) return body;
    return body.encoding.bits <= 4 && width >= MIN_WIDTH_FOR_6_BITS ? affine(METHOD_MIN_MAX, 6, 128)
                                                                    : affine(METHOD_MIN_MAX, 8, 64);
}
