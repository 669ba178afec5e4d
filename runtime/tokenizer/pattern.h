/* A regular expression from a stranger's file, whose searches take time in proportion to the text at most. */
#pragma once

#include "runtime/tokenizer/span.h"

typedef struct pattern pattern;

pattern *pattern_open(span source, qerror *err);
void pattern_close(pattern *self);

typedef struct {
    bool exists;
    size_t start, end;
} pattern_match;

/* The first match at or after `from` in valid UTF-8. A search that is not quick is paid from *work_left, and it is an
 * error to run out. */
bool pattern_find(pattern *self, span subject, size_t from, size_t *work_left, pattern_match *found, qerror *err);
