#include "common/buffer.h"

#include "common/memory.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

char *buffer_extend(buffer *out, size_t size) {
    out->data = must_reserve(out->data, &out->capacity, out->size + size + 1, 1);
    out->size += size;
    out->data[out->size] = '\0';
    return out->data + out->size - size;
}

void buffer_append(buffer *out, const void *bytes, size_t size) {
    char *room = buffer_extend(out, size);
    if (size) memcpy(room, bytes, size);
}

void buffer_append_text(buffer *out, const char *text) {
    buffer_append(out, text, strlen(text));
}

void buffer_printf(buffer *out, const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *text = must_format_list(format, args);
    va_end(args);
    buffer_append_text(out, text);
    free(text);
}

void buffer_truncate(buffer *out, size_t size) {
    if (size >= out->size) return;
    out->size = size;
    out->data[size] = '\0';
}

void buffer_free(buffer *out) {
    free(out->data);
    *out = (buffer){0};
}
