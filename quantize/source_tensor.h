/* A checkpoint's tensor, whichever kind of file holds it. */
#pragma once

#include "common/memory.h"
#include "quantize/strided_view.h"

typedef struct source_tensor {
    const char *name;
    tensor_shape shape;
    const dtype *type;
    uint64_t bytes;
    const input_file *file;
    /* It lies row by row at `offset` in that file, unless it has a view, pieces or codes. */
    uint64_t offset;
    const strided_view *view;
    const struct source_tensor *pieces; /* of one shape, which follow each other along `joined_axis` */
    uint32_t piece_count, joined_axis;
    const struct coded_weight *coded; /* what another library quantized, of which these floats are the values */
    bool is_idle;                     /* a bias of zeros, for which the model need not have a place */
} source_tensor;

typedef struct {
    source_tensor *items;
    size_t count, capacity;
} source_list;

/* Reads a stretch of the tensor's bytes, counted as if it were row-major. Safe to call from several threads. */
bool source_read(const source_tensor *tensor, uint64_t first_byte, void *out, size_t bytes, qerror *err);
