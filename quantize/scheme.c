#include "quantize/scheme.h"

#include "common/memory.h"

#include <inttypes.h>
#include <string.h>

enum {
    INT4_GROUP = 128,
    NF4_GROUP = 64,
    CODEBOOK_GROUP = 32,
    /* Narrow models pack more into each channel of their head: 6 bits cost gpt2 more KL than its 4-bit layers do. */
    MIN_WIDTH_FOR_6_BITS = 2048,
    MAX_SCHEMES = 256,
};

#define ROTATED "-rot"

static const uint32_t groups[] = {32, 64, 128, 256};

static scheme affine(method how, uint32_t bits, uint32_t group) {
    return (scheme){how, .encoding = {CODES_UNIFORM, bits, SCALES_BF16_OFFSET, .group = group}};
}

static scheme with_awq(scheme base) {
    base.awq = true;
    return base;
}

static scheme with_gptq(scheme base) {
    base.gptq = true;
    return base;
}

/* From six bits on, the format's levels are evenly spaced. */
scheme scheme_codebook(uint32_t bits, uint32_t group) {
    code_kind codes = bits <= MAX_CODEBOOK_BITS ? CODES_CODEBOOK : CODES_UNIFORM;
    return (scheme){METHOD_CODEBOOK, .encoding = {codes, bits, SCALES_BF16_SHIFT, .group = group}};
}

static scheme symmetric_int8(uint32_t group) {
    return (scheme){METHOD_SYMMETRIC, .encoding = {CODES_UNIFORM, 8, SCALES_BF16, .group = group}};
}

static scheme nf4(scale_kind scales, uint32_t group) {
    return (scheme){METHOD_NF4, .encoding = {CODES_TABLE, TABLE_BITS, scales, .group = group}};
}

/* A name up to its group, and the group that may be left out. */
typedef struct {
    const char *prefix, *word;
    bool has_bits;
    uint32_t default_group;
} name_stem;

static name_stem stem_of(scheme chosen) {
    switch (chosen.method) {
    case METHOD_KEEP: return (name_stem){"", "none", false, 0};
    case METHOD_CAST: return (name_stem){"", code_kind_names[chosen.encoding.codes], false, 0};
    case METHOD_SYMMETRIC: return (name_stem){"", "int8wo", false, 0};
    case METHOD_NF4: return (name_stem){"", "nf4", false, NF4_GROUP};
    case METHOD_CODEBOOK: return (name_stem){chosen.gptq ? "gptq-" : "", "codebook-", true, CODEBOOK_GROUP};
    default: break;
    }
    if (chosen.awq || chosen.gptq) return (name_stem){chosen.awq ? "awq-uint" : "gptq-", "", true, INT4_GROUP};
    return chosen.encoding.bits == 4 ? (name_stem){"", "int4wo", false, INT4_GROUP}
                                     : (name_stem){"", "uintx-", true, 0};
}

/* `short_form` leaves out a group that is the scheme's default. */
static short_text spell(scheme chosen, bool short_form) {
    encoding stored = chosen.encoding;
    name_stem stem = stem_of(chosen);
    char bits[] = {(char)(stem.has_bits ? '0' + stored.bits : 0), 0}, group[12] = "";
    if (stored.group && !(short_form && stored.group == stem.default_group))
        snprintf(group, sizeof group, "-%" PRIu32, stored.group);
    const char *option = chosen.method == METHOD_HQQ ? "-hqq" : stored.scales == SCALES_F32 ? "-single" : "";
    const char *const parts[] = {stem.prefix, stem.word, bits, group, option, stored.rotated ? ROTATED : ""};
    short_text name = {""};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        strncat(name.text, parts[i], sizeof name.text - 1 - strlen(name.text));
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
            all[count++] = with_gptq(affine(METHOD_MIN_MAX, bits, groups[i]));
            if (bits < MIN_CODEBOOK_BITS) continue;
            all[count++] = scheme_codebook(bits, groups[i]);
            all[count++] = with_gptq(scheme_codebook(bits, groups[i]));
        }
    }
    return count;
}

/* Rewrites the spellings that spell() never makes. */
static short_text usual_spelling(const char *name, size_t length) {
    static const char alias[] = "uintx-4-";
    short_text usual;
    if (text_starts_with(name, alias) && length >= strlen(alias))
        snprintf(usual.text, sizeof usual.text, "int4wo-%.*s", (int)(length - strlen(alias)), name + strlen(alias));
    else
        snprintf(usual.text, sizeof usual.text, "%.*s", (int)length, name);
    if (text_ends_with(usual.text, "codebook")) strncat(usual.text, "-4", sizeof usual.text - 1 - strlen(usual.text));
    return usual;
}

bool scheme_parse(const char *name, scheme *out, qerror *err) {
    scheme all[MAX_SCHEMES];
    short_text spellings[2 * MAX_SCHEMES];
    bool rotated = text_ends_with(name, ROTATED);
    short_text wanted = usual_spelling(name, strlen(name) - (rotated ? strlen(ROTATED) : 0));
    size_t count = list_schemes(all);
    for (size_t i = 0; i < 2 * count; i++) {
        spellings[i] = spell(all[i / 2], i % 2);
        *out = all[i / 2];
        if (strcmp(spellings[i].text, wanted.text) == 0) return scheme_set_rotation(out, rotated, err);
    }
    nearest_name nearest = {.wanted = wanted.text};
    for (size_t i = 0; i < 2 * count; i++)
        nearest_name_offer(&nearest, spellings[i].text);
    return fail(err, "unknown scheme \"%s\"; did you mean \"%s%s\"?", name, nearest.best, rotated ? ROTATED : "");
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
    if ((chosen->method != METHOD_MIN_MAX && chosen->method != METHOD_HQQ) || chosen->gptq)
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

scheme scheme_for_vocabulary(scheme body, uint32_t width) {
    if (encoding_is_float(body.encoding) || body.is_open) return body;
    return body.encoding.bits <= 4 && width >= MIN_WIDTH_FOR_6_BITS ? affine(METHOD_MIN_MAX, 6, 128)
                                                                    : affine(METHOD_MIN_MAX, 8, 64);
}
