#include "quantize/name_regex.h"

#include "common/memory.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

enum { MAX_HEAP_KIB = 16 << 10 };

name_regex *name_regex_compile(const char *text, regex_reach reach, qerror *err) {
    int code;
    PCRE2_SIZE offset;
    uint32_t options = PCRE2_UTF | PCRE2_ANCHORED | (reach == MATCH_WHOLE_NAME ? PCRE2_ENDANCHORED : 0);
    name_regex *regex =
        pcre2_compile((PCRE2_SPTR)text + strlen(REGEX_PREFIX), PCRE2_ZERO_TERMINATED, options, &code, &offset, NULL);
    if (regex) return regex;
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(code, reason, sizeof reason);
    error_set(err, "not a regular expression: %s, at character %zu", (const char *)reason, offset);
    return NULL;
}

void name_regex_free(name_regex *regex) {
    pcre2_code_free(regex);
}

bool name_regex_match(const name_regex *regex, const char *name, bool *matches, qerror *err) {
    pcre2_match_data *match = must(pcre2_match_data_create(1, NULL));
    pcre2_match_context *limits = must(pcre2_match_context_create(NULL));
    pcre2_set_match_limit(limits, MAX_REGEX_STEPS);
    pcre2_set_heap_limit(limits, MAX_HEAP_KIB);
    int result = pcre2_match(regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, match, limits);
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    *matches = result >= 0;
    return result >= PCRE2_ERROR_NOMATCH || fail(err, "it needs too much work to match against %s; simplify it", name);
}
