/* A test program's own temporary folder, removed when it exits. */
#pragma once

#include "common/buffer.h"

/* A path in that folder, valid until the program exits. */
const char *scratch_path(const char *format, ...) PRINTF_LIKE(1, 2);

/* Creates the file's folder too. Returns `path`. */
const char *write_file(const char *path, const void *bytes, size_t size);
const char *write_text(const char *path, const char *text);
void remove_tree(const char *path);
buffer read_file(const char *path);
void flip_bit(const char *path, size_t byte, unsigned bit);
