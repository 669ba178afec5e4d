/* Text as people save it. */
#pragma once

#include "common/buffer.h"

/* Fails unless `text` is UTF-8 without NULs. `name` words the error. */
bool text_check(const char *text, size_t size, const char *name, qerror *err);

/* Drops a byte order mark, and turns every line end into a line feed. */
void text_unify(buffer *text);

/* Reads a file or pipe of at most `limit` bytes, checks it and unifies it. One that holds only blanks is an error. */
bool text_file_read(const char *path, size_t limit, buffer *text, qerror *err);
