#include "runtime/template/characters.h"

#include <string.h>
#include <utf8proc.h>
#include <wchar.h>

enum { CAPITAL_DOTTED_I = 0x130, CAPITAL_SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };

static bool is_continuation(char byte) {
    return (byte & 0xc0) == 0x80;
}

static bool is_among(int32_t character, const wchar_t *set) {
    return character && wcschr(set, (wchar_t)character);
}

int32_t string_character(value string, size_t at) {
    int32_t character;
    utf8proc_iterate((const uint8_t *)string.bytes + at, (utf8proc_ssize_t)(string.size - at), &character);
    return character;
}

size_t string_after(value string, size_t at) {
    do
        at++;
    while (at < string.size && is_continuation(string.bytes[at]));
    return at;
}

size_t string_before(value string, size_t at) {
    do
        at--;
    while (is_continuation(string.bytes[at]));
    return at;
}

size_t string_length(context *cx, value string) {
    context_spend_bytes(cx, string.size);
    size_t length = 0;
    for (size_t i = 0; i < string.size; i++)
        length += !is_continuation(string.bytes[i]);
    return length;
}

value string_part(value string, size_t start, size_t end) {
    return value_string(string.bytes + start, end - start);
}

void string_append_character(context *cx, value *string, int32_t character) {
    uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(character, bytes);
    string_append(cx, string, value_string((const char *)bytes, size));
}

size_t string_find(context *cx, value string, size_t from, value part) {
    const char *found = memmem(string.bytes + from, string.size - from, part.bytes, part.size);
    size_t at = found ? (size_t)(found - string.bytes) : SIZE_MAX;
    context_spend_bytes(cx, MIN_OF(at, string.size) - from + part.size);
    return at;
}

static bool is_line_break(int32_t character) {
    return is_among(character, L"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029");
}

bool character_is_space(int32_t character) {
    return is_line_break(character) || is_among(character, L"\t\x1f") ||
           utf8proc_category(character) == UTF8PROC_CATEGORY_ZS;
}

bool character_is_printable(int32_t character) {
    char class = utf8proc_category_string(character)[0];
    return character == ' ' || (class != 'C' && class != 'Z');
}

static bool is_stripped(context *cx, value string, size_t at, value set) {
    context_spend(cx, 1);
    if (!value_is_given(set)) return character_is_space(string_character(string, at));
    return string_find(cx, set, 0, string_part(string, at, string_after(string, at))) != SIZE_MAX;
}

value string_strip(context *cx, value string, value set, int sides) {
    if (value_is_given(set)) value_need(cx, set, VALUE_STRING);
    size_t start = 0, end = string.size;
    while (sides & STRIP_LEFT && start < end && is_stripped(cx, string, start, set))
        start = string_after(string, start);
    while (sides & STRIP_RIGHT && start < end && is_stripped(cx, string, string_before(string, end), set))
        end = string_before(string, end);
    return string_part(string, start, end);
}

value string_lines(context *cx, value string) {
    value lines = value_empty(VALUE_LIST);
    context_spend(cx, string.size);
    size_t start = 0;
    for (size_t at = 0; at < string.size; at = string_after(string, at)) {
        if (!is_line_break(string_character(string, at))) continue;
        list_append(cx, &lines, string_part(string, start, at));
        if (string.bytes[at] == '\r' && at + 1 < string.size && string.bytes[at + 1] == '\n') at++;
        start = string_after(string, at);
    }
    if (start < string.size) list_append(cx, &lines, string_part(string, start, string.size));
    return lines;
}

static bool is_raised_or_lowered_letter(int32_t character) {
    const utf8proc_property_t *property = utf8proc_get_property(character);
    return property->category == UTF8PROC_CATEGORY_LM &&
           (property->decomp_type == UTF8PROC_DECOMP_TYPE_SUPER || property->decomp_type == UTF8PROC_DECOMP_TYPE_SUB);
}

/* utf8proc lacks Unicode's property of that name. */
static bool is_cased(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL || category == UTF8PROC_CATEGORY_LT ||
           utf8proc_tolower(character) != utf8proc_toupper(character) || is_raised_or_lowered_letter(character) ||
           is_among(character, L"\u00aa\u00ba\u02c0\u02c1\u037a");
}

/* Marks, modifiers and the punctuation inside words, which the rule for the final sigma looks past. */
static bool is_case_ignorable(int32_t character) {
    return strstr("Mn Me Cf Lm Sk", utf8proc_category_string(character)) ||
           is_among(character, L"'.:\u00b7\u0387\u2018\u2019\u2024\u2027");
}

static bool letter_follows(value string, size_t at) {
    while (at < string.size && is_case_ignorable(string_character(string, at)))
        at = string_after(string, at);
    return at < string.size && is_cased(string_character(string, at));
}

/* The letters whose capitals are several letters, such as the sharp s, are those that fold to several. */
static void append_capital(context *cx, value *out, int32_t character, bool title) {
    int32_t folded[4];
    utf8proc_ssize_t count = utf8proc_decompose_char(character, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || utf8proc_category(character) == UTF8PROC_CATEGORY_LU) {
        string_append_character(cx, out, title ? utf8proc_totitle(character) : utf8proc_toupper(character));
        return;
    }
    if (title) context_fail(cx, "the title case of U+%04X is not supported", (unsigned)character);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        string_append_character(cx, out, utf8proc_toupper(folded[i]));
}

static bool takes_capital(letter_case style, value string, size_t at) {
    if (style == CASE_LOWER) return false;
    if (style == CASE_UPPER || at == 0) return true;
    int32_t previous = string_character(string, string_before(string, at));
    if (style == CASE_WORDS) return character_is_space(previous) || is_among(previous, L"-({[<");
    return style == CASE_TITLE && !is_cased(previous);
}

value string_recase(context *cx, value string, letter_case style) {
    value out = value_text("");
    bool after_letter = false;
    for (size_t at = 0; at < string.size; at = string_after(string, at)) {
        int32_t character = string_character(string, at);
        bool capital = takes_capital(style, string, at);
        if (capital)
            append_capital(cx, &out, character, style == CASE_CAPITALIZED || style == CASE_TITLE);
        else if (character == CAPITAL_DOTTED_I)
            string_append_text(cx, &out, "i\u0307");
        else if (character == CAPITAL_SIGMA && after_letter && !letter_follows(string, string_after(string, at)))
            string_append_character(cx, &out, FINAL_SIGMA);
        else
            string_append_character(cx, &out, utf8proc_tolower(character));
        /* Jinja lowers the rest of a word apart from its first letter. */
        if (!is_case_ignorable(character)) after_letter = is_cased(character) && !(capital && style == CASE_WORDS);
    }
    return out;
}
