/* A checkpoint's tensor, whichever kind of file holds it. */
#pragma once

#include "common/file.h"
#include "common/memory.h"
#include "format/tensor.h"

typedef struct {
    const char *name;
    tensor_shape shape;
    const dtype *type;
    const input_file *file;
    uint64_t offset, bytes; /* in that file */
} source_tensor;

typedef struct {
    source_tensor *items;
    size_t count, capacity;
} source_list;

/* Reads a stretch of the tensor's bytes, counted as if it were row-major. Safe to call from several threads. */
bool source_read(const source_tensor *tensor, uint64_t first_byte, void *out, size_t bytes, qerror *err);
