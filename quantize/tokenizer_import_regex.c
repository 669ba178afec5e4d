#include "quantize/tokenizer_import_regex.h"

#include "common/memory.h"
#include "common/text.h"

#include <ctype.h>
#include <string.h>

/* Each function below measures the construct at `at`, and gives 0 if PCRE2 might read it in another way. */

static size_t measure_escape(const char *at) {
    if (at[1] == 'p' || at[1] == 'P') {
        /* General categories alone: a script's name stands for a wider set in PCRE2. */
        if (at[2] != '{' || !isupper((unsigned char)at[3])) return 0;
        size_t close = islower((unsigned char)at[4]) ? 5 : 4;
        return at[close] == '}' && strchr("LMNPSZC", at[3]) ? close + 1 : 0;
    }
    if (at[1] == 'x' && at[2] == '{') {
        size_t close = 3 + strspn(at + 3, "0123456789abcdefABCDEF");
        return at[close] == '}' ? close + 1 : 0;
    }
    if (at[1] == 'x') return at[2] >= '0' && at[2] <= '7' ? 2 : 0; /* from \x80 on, it is a byte to Oniguruma */
    return at[1] && (!isalnum((unsigned char)at[1]) || strchr("sSdDrntfAz", at[1])) ? 2 : 0;
}

static size_t measure_group_opening(const char *at) {
    static const char *const shared[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (size_t i = 0; i < COUNT_OF(shared); i++)
        if (text_starts_with(at, shared[i])) return strlen(shared[i]);
    return at[1] == '?' || at[1] == '*' ? 0 : 1;
}

/* Oniguruma alone reads {,n} as a count, {n,m}+ as a repeated repeat, and {n}? as an optional one. */
static size_t measure_count(const char *at) {
    size_t close = 1 + strspn(at + 1, "0123456789,");
    if (close == 1 || at[close] != '}') return 1;
    bool is_range = memchr(at, ',', close);
    return at[1] == ',' || at[close + 1] == '+' || (at[close + 1] == '?' && !is_range) ? 0 : close + 1;
}

static size_t measure(const char *at, bool in_class) {
    if (*at == '\\') return measure_escape(at);
    if (in_class) return *at == '[' || text_starts_with(at, "&&") ? 0 : 1;
    if (*at == '(') return measure_group_opening(at);
    if (*at == '{') return measure_count(at);
    if (*at != '[') return 1;
    size_t size = at[1] == '^' ? 2 : 1;
    return at[size] == ']' ? size + 1 : size;
}

bool regex_from_oniguruma(buffer *out, const char *pattern, qerror *err) {
    bool in_class = false;
    for (const char *at = pattern; *at;) {
        size_t size = measure(at, in_class);
        if (size == 0) return fail(err, "this release does not implement the regular expression at \"%.12s\"", at);
        if (text_starts_with(at, "\\s") || text_starts_with(at, "\\S")) /* PCRE2's own takes U+180E too */
            buffer_append_text(out, at[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}");
        else
            buffer_append(out, at, size);
        in_class = in_class ? *at != ']' : *at == '[';
        at += size;
    }
    return true;
}

void regex_from_literal(buffer *out, const char *text) {
    for (; *text; text++) {
        if (strchr("\\^$.[]|()?*+{}", *text)) buffer_append_text(out, "\\");
        buffer_append(out, text, 1);
    }
}
