/* Reads a tensor that does not lie row by row in its file, such as a transposed one, as if it did. */
#pragma once

#include "common/file.h"
#include "format/tensor.h"

/* A few rows of such a tensor are scattered over all of it, and would take a system call for every few bytes. So some
 * megabytes of rows are gathered at once, and kept here for the reads that follow. It grows to 32 MiB at most. */
typedef struct view_cache view_cache;

view_cache *view_cache_create(void);
void view_cache_free(view_cache *cache);

typedef struct {
    const input_file *file;
    uint64_t offset; /* of the first element, in bytes */
    uint32_t element_bytes;
    tensor_shape shape;
    uint64_t strides[MAX_RANK]; /* in elements */
    view_cache *cache;          /* which knows the view by its address */
} strided_view;

/* The bytes from the start of the first element to the end of the last. False on overflow. */
bool view_span(const strided_view *view, uint64_t *bytes);

bool view_is_row_major(const strided_view *view);

/* The view's span must lie inside its file. Safe to call from several threads. */
bool view_read(const strided_view *view, uint64_t first_byte, void *out, size_t bytes, qerror *err);
