/* Regular expressions of tokenizer.json, which are Oniguruma's, rewritten for PCRE2. */
#pragma once

#include "common/buffer.h"

/* Appends a pattern with the same meaning. A construct that the two read differently is refused by name. */
bool regex_from_oniguruma(buffer *out, const char *pattern, qerror *err);

/* Appends a pattern that matches exactly `text`. */
void regex_from_literal(buffer *out, const char *text);
