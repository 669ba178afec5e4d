/* A quantized matrix as other libraries see it: one linear layer, whose rows and columns are in the source's order. */
#pragma once

#include "format/foreign.h"
#include "format/qfile.h"

/* What is true of at least one group. */
typedef enum {
    HAS_OFFSET = 1 << 0,
    HAS_REAL_OFFSET = 1 << 1, /* no code stands for 0 */
    HAS_ZERO_AT_CODE_0 = 1 << 2,
    HAS_SCALE_BEYOND_BF16 = 1 << 3,
    HAS_SCALE_BEYOND_F16 = 1 << 4,
    HAS_SCALE_BELOW_F16 = 1 << 5,  /* which rounds to a subnormal; the flag above leaves these out */
    HAS_SHIFT_BEYOND_F32 = 1 << 6, /* the shift is minus the value of code 0 */
} scale_fact;

typedef struct {
    const qtensor *tensor;
    const uint8_t *matrix; /* the first slice */
    const char *name;      /* of the module */
    encoding encoding;
    uint32_t rows, columns; /* the rows of all slices */
    /* As exported: a divisor of both the stored group and `columns`, so that a scale may be repeated. */
    uint32_t group;
    unsigned facts;
    bool is_expert, is_head;
} linear_layer;

/* Compares the tensor's checksums, and reads all its scales for the facts. */
bool linear_layer_open(linear_layer *layer, const qfile *file, const qtensor *tensor, qerror *err);

/* Whether each row has a single scale. */
static inline bool layer_is_per_row(const linear_layer *layer) {
    return layer->tensor->layout.groups == 1;
}

static inline uint32_t layer_groups(const linear_layer *layer) {
    return layer->columns / layer->group;
}

typedef struct {
    const linear_layer *layer;
    size_t rows, columns, groups;
    uint8_t *codes;         /* [rows, columns] */
    float *scales, *shifts; /* [rows, groups], like the zeros */
    uint8_t *zeros;         /* the code that stands for 0, unless the layer has real offsets */
} unpacked_layer;

unpacked_layer layer_unpack(const linear_layer *layer);
void unpacked_layer_free(unpacked_layer *unpacked);
