/* Unicode as the tokenizers library knows it: the categories of version 16 and the normal forms of version 9, over a
 * PCRE2 and a utf8proc that know version 14 or later. Every function takes invalid UTF-8 too. */
#pragma once

#include "runtime/tokenizer/span.h"

#include <stdint.h>

enum { INVALID_BYTE = -1 };

/* The character at *at, which moves past it; or INVALID_BYTE, and *at moves by one. */
int32_t unicode_next(span text, size_t *at);

/* The same for the character that ends at *at, which moves to its start. */
int32_t unicode_previous(span text, size_t *at);

bool unicode_is_space(int32_t code); /* White_Space */
bool unicode_is_word(int32_t code);  /* \w, by Unicode Technical Standard 18 */

/* What a regular expression should see in place of `text`: valid UTF-8 with the same offsets, in which each invalid
 * byte is U+001A and each character too new for PCRE2 is an old one of its category. It is `text` itself, or lies in
 * `scratch`. */
span unicode_for_matching(span text, buffer *scratch);

/* Appends the NFC form, in O(n log n). Invalid bytes pass through. */
void unicode_append_nfc(buffer *out, span text);
