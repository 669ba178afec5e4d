/* What people have in place of the file that they wanted: a download that failed, or another format. */
#pragma once

#include "common/error.h"

#include <stddef.h>

enum { TELLING_BYTES = 512 }; /* this much of a file's start is enough */

/* Fails, saying what was `expected` and what the file is, if its start shows it to be one of those. A caller that reads
 * one of the binary formats asks only about what it has refused. */
bool check_file_kind(const void *start, size_t size, const char *expected, qerror *err);

bool is_web_page(const void *start, size_t size);
