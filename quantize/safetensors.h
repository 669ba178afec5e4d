/* Reads and validates the header of a safetensors file. */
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

/* Appends the file's tensors in the order of their data. Their names go into `names`. */
bool safetensors_read(const input_file *file, arena *names, source_list *tensors, qerror *err);
