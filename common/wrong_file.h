/* What people have in place of the file that they wanted: a download that failed, or another format. */
#pragma once

#include "common/buffer.h"

enum { TELLING_BYTES = 512 }; /* this much of a file's start is enough */

/* Fails, saying what was `expected` and what the file is, if its start shows it to be one of those. A caller that reads
 * one of the binary formats asks only about what it has refused. */
bool check_file_kind(const void *start, size_t size, const char *expected, qerror *err);

/* file_read_all() into an empty buffer, and then that check. */
bool file_read_expected(const char *path, const char *expected, size_t limit, buffer *out, qerror *err);

bool is_web_page(const void *start, size_t size);
