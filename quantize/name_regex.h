/* Regular expressions for the names of modules, which rules and compressed-tensors' targets write after "re:". */
#pragma once

#include "common/error.h"

#define REGEX_PREFIX "re:"

/* Each is tried on every name, so these bound the work for a name. */
enum { MAX_PATTERNS = 4096, MAX_REGEX_STEPS = 100000 };

typedef struct pcre2_real_code_8 name_regex;

typedef enum { MATCH_WHOLE_NAME, MATCH_START_OF_NAME } regex_reach;

/* `text` starts with REGEX_PREFIX. */
name_regex *name_regex_compile(const char *text, regex_reach reach, qerror *err);
void name_regex_free(name_regex *regex);

/* Fails if the match needs too much work. */
bool name_regex_match(const name_regex *regex, const char *name, bool *matches, qerror *err);
