/* A growing string of bytes. A zeroed buffer is empty; after any append, `data` is followed by a NUL. */
#pragma once

#include "common/error.h"

#include <stddef.h>

typedef struct {
    char *data;
    size_t size, capacity;
} buffer;

/* Lengthens the buffer by `size` bytes and returns them for the caller to fill. */
char *buffer_extend(buffer *out, size_t size);
void buffer_append(buffer *out, const void *bytes, size_t size);
void buffer_append_text(buffer *out, const char *text);
void buffer_printf(buffer *out, const char *format, ...) PRINTF_LIKE(2, 3);
void buffer_truncate(buffer *out, size_t size);
void buffer_free(buffer *out);
