/* Strings as Python sees them: sequences of code points. Positions here are byte offsets at which a character
 * starts, or the string's size. */
#pragma once

#include "runtime/template/value.h"

int32_t string_character(value string, size_t at);
size_t string_after(value string, size_t at);
size_t string_before(value string, size_t at);
size_t string_length(context *cx, value string);
value string_part(value string, size_t start, size_t end);
void string_append_character(context *cx, value *string, int32_t character);

/* The first position of `part` at or after `from`, or SIZE_MAX. */
size_t string_find(context *cx, value string, size_t from, value part);

bool character_is_space(int32_t character);
bool character_is_printable(int32_t character);

enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = STRIP_LEFT | STRIP_RIGHT };

/* Removes the characters of `set` from the ends; white space if `set` is none. */
value string_strip(context *cx, value string, value set, int sides);

value string_lines(context *cx, value string);

typedef enum {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
    CASE_TITLE, /* Python's method: a word is a run of letters */
    CASE_WORDS, /* Jinja's `title` filter: a word follows a space, a hyphen or an opening bracket */
} letter_case;

value string_recase(context *cx, value string, letter_case style);
