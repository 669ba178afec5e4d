/* Borrowed bytes, which may hold NULs and need not end in one. */
#pragma once

#include "common/buffer.h"

#include <string.h>

typedef struct {
    const char *data;
    size_t size;
} span;

static inline span span_of_text(const char *text) {
    return (span){text, strlen(text)};
}

static inline span span_of_buffer(const buffer *bytes) {
    return (span){bytes->data ? bytes->data : "", bytes->size};
}

static inline span span_slice(span whole, size_t start, size_t end) {
    return (span){whole.data + start, end - start};
}

static inline bool span_starts_with(span text, span prefix) {
    return text.size >= prefix.size && memcmp(text.data, prefix.data, prefix.size) == 0;
}

static inline bool span_equals(span a, span b) {
    return a.size == b.size && span_starts_with(a, b);
}

/* The offset of the first `part` at or after `from`; or the size of `text`. */
static inline size_t span_find(span text, size_t from, span part) {
    const char *found = memmem(text.data + from, text.size - from, part.data, part.size);
    return found ? (size_t)(found - text.data) : text.size;
}

static inline void span_append(buffer *out, span text) {
    buffer_append(out, text.data, text.size);
}
