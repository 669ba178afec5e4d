#include "quantize/scheme_aliases.h"

#include "common/text.h"

#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define SPINQUANT "spinquant-"
#define INTX "int8_dynamic_activation_intx_weight-([1-8])"

/* A pattern matches a whole name, and starts with plain text. The first match counts. */
static const struct {
    const char *pattern, *ours, *why_not;
} aliases[] = {
    {"autoquant.*sparse", .why_not = "qpack has no sparse schemes"},
    {"autoquant(_v2)?", .ours = "int8wo"},
    {"autoquant(_v2)?-(int4|int4hqq|gemlite-int4|all)", .ours = "int4wo-64-hqq"},
    {"autoquant(_v2)?-float8", .ours = "float8wo"},
    {"autoquant(_v2)?-fp", .ours = "bf16"},
    {"gemlite(?:-8|-16|-32)?-8-None", .ours = "int8wo"},
    {"gemlite(?:-8|-16|-32)?-4-(32|64|128|256)", .ours = "int4wo-$1-hqq"},
    {"gemlite-.*", .why_not = "qpack has gemlite's 8 bits by row, and its 4 bits in groups of 32 to 256"},
    {"int4wo-(\\d+)-(?i:gptq)", .ours = "gptq-4-$1"},
    {"int4dq-4", .why_not = "qpack rounds no input to 4 bits; the nearest is int4dq-8"},
    {INTX "-(?:0|-1)-?", .ours = "intxdq-$1"},
    {INTX "-(?:0|-1)-\\w+", .ours = "intxdq-$1-asym"},
    {INTX "-(\\d+)-?", .ours = "intxdq-$1-$2"},
    {INTX "-(\\d+)-\\w+", .ours = "intxdq-$1-$2-asym"}, /* torchao takes any word there as a yes, "false" too */
    {"float8dq(-tensor)?", .ours = "float8dq-row"},
    {"qint8", .ours = "int8wo"},
    {"qfloat8(_e4m3fn)?", .ours = "float8wo"},
    {"qfloat8_(e5m2|e4m3fnuz)", .why_not = "qpack's 8-bit float is e4m3fn; the nearest is float8wo"},
    {"sparse.*", .why_not = "qpack has no sparse schemes"},
    {"semi", .why_not = "qpack has no sparse schemes"},
    {"bsr.*", .why_not = "qpack has no sparse schemes"},
    {"spinquant", .why_not = "qpack rotates only what it quantizes; name a scheme too, as in spinquant-int8wo"},
};

bool scheme_asks_for_rotation(const char *name) {
    return text_ends_with(name, ROTATED) || text_starts_with(name, SPINQUANT);
}

/* Compiles a pattern only for a name that starts as it does: rules files name thousands of schemes. */
static bool rewrite(const char *pattern, const char *replacement, const char *name, short_text *out) {
    if (strncmp(name, pattern, strcspn(pattern, "(.")) != 0) return false;
    int code;
    PCRE2_SIZE offset, size = sizeof out->text;
    pcre2_code *regex = must(pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                           PCRE2_ANCHORED | PCRE2_ENDANCHORED, &code, &offset, NULL));
    int matches = pcre2_substitute(regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, NULL, NULL,
                                   (PCRE2_SPTR)replacement, PCRE2_ZERO_TERMINATED, (PCRE2_UCHAR *)out->text, &size);
    pcre2_code_free(regex);
    return matches > 0;
}

static const char *without_rotation(const char *name, arena *memory) {
    if (text_starts_with(name, SPINQUANT)) name += strlen(SPINQUANT);
    return arena_format(memory, "%.*s", (int)(strlen(name) - (text_ends_with(name, ROTATED) ? strlen(ROTATED) : 0)),
                        name);
}

/* COUNT_OF(aliases) if the name is none of them. */
static size_t find_alias(const char *name, short_text *ours) {
    size_t i = 0;
    while (i < COUNT_OF(aliases) && !rewrite(aliases[i].pattern, aliases[i].ours ? aliases[i].ours : "", name, ours))
        i++;
    return i;
}

const char *scheme_alias_resolve(const char *name, arena *memory, qerror *err) {
    const char *plain = without_rotation(name, memory);
    short_text ours;
    size_t found = find_alias(plain, &ours);
    if (found == COUNT_OF(aliases))
        return text_ends_with(plain, "codebook") ? arena_format(memory, "%s-4", plain) : plain;
    if (aliases[found].ours) return arena_format(memory, "%s", ours.text);
    fail(err, "the scheme %s is not implemented: %s", name, aliases[found].why_not);
    return NULL;
}

bool scheme_is_alias(const char *name) {
    arena memory = {0};
    bool is_alias = text_starts_with(name, SPINQUANT) ||
                    find_alias(without_rotation(name, &memory), &(short_text){0}) < COUNT_OF(aliases);
    arena_free(&memory);
    return is_alias;
}
