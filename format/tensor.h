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

/* How the source orders the rows of a matrix that makes attention heads. Zeroed, they lie as they are stored. */
typedef struct {
    uint32_t head_size;
    uint32_t paired_heads;  /* in this many heads, the first ones, it alternates the rows of the two halves */
    uint32_t group_queries; /* if not 0, it follows each this many query heads with their key head and value head */
} head_order;

/* A tensor is stored either plain, as its source's bytes, or as one or more matrices of one layout. */
typedef struct {
    const char *name; /* name, shape and type are the source checkpoint's */
    tensor_shape shape;
    const dtype *type;
    const char *scheme;
    double sqnr_db; /* infinite if nothing was lost */
    bool is_matrix;
    bool transposed; /* the source holds each matrix as [columns, rows] */
    uint32_t slices; /* matrices, one after another: fused experts, or a gate and its partner */
    head_order source_order;
    matrix_layout layout;
    uint64_t offset, bytes; /* in the file; multiples of 64 */
} qtensor;

static inline uint64_t slice_offset(const qtensor *matrix, uint32_t slice) {
    return matrix->offset + slice * matrix->layout.bytes;
}

/* How many slices lie side by side in each matrix of a transposed source; 1 for any other. */
static inline uint32_t slices_abreast(const qtensor *matrix) {
    return matrix->transposed ? (uint32_t)(matrix->shape.sides[matrix->shape.rank - 1] / matrix->layout.rows) : 1;
}

/* Where a stored row of a slice lies in the source's slice. */
uint32_t source_row_of(const qtensor *matrix, uint32_t row);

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
