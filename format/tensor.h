/* One entry of a file's index (SPEC.md, "index"). */
#pragma once

#include "common/json.h"
#include "common/text.h"
#include "format/dtype.h"

enum { MAX_RANK = 8, MAX_TENSORS = 1 << 20 };

typedef struct {
    uint32_t rank;
    uint64_t sides[MAX_RANK];
    uint64_t elements;
} tensor_shape;

/* A tensor is stored either plain, as its source's bytes, or as one or more matrices of one layout. */
typedef struct {
    const char *name; /* name, shape and type are the source checkpoint's */
    tensor_shape shape;
    const dtype *type;
    const char *scheme;
    double sqnr_db; /* infinite if nothing was lost */
    bool is_matrix;
    bool transposed; /* the source holds each matrix as [columns, rows] */
    uint32_t slices; /* matrices, one after another: more than one for fused experts */
    matrix_layout layout;
    uint64_t offset, bytes; /* in the file; multiples of 64 */
} qtensor;

bool shape_from_json(const cJSON *sides, tensor_shape *shape, qerror *err);
cJSON *shape_to_json(const tensor_shape *shape);
bool shape_equals(const tensor_shape *a, const tensor_shape *b);

/* "[576, 1536]" */
typedef struct {
    char text[MAX_RANK * 22 + 3];
} shape_text;

shape_text text_of_shape(const tensor_shape *shape);

/* Sets `bytes` from the other fields; fails if they contradict the shape. */
bool tensor_measure(qtensor *tensor, qerror *err);

/* The tensor borrows its strings from `entry`. */
bool tensor_from_json(const cJSON *entry, qtensor *tensor, qerror *err);
cJSON *tensor_to_json(const qtensor *tensor);
