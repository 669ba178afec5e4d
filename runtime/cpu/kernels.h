/* The CPU's kernels: one source, compiled once for each instruction set. They neither allocate nor start threads.
 *
 * Quantized weights meet inputs that are rounded to 16 bits. Eight would multiply faster, but are too coarse for real
 * models (docs/performance.md). */
#pragma once

#include "format/decoder.h"
#include "runtime/host_math.h"

#include <stdalign.h>

enum {
    RUN_BLOCKS = 4,      /* of an input that share a scale, and whose products are summed as integers */
    STRETCH_BLOCKS = 16, /* of a panel that fit the first cache once unpacked */
    STRETCH_COLUMNS = STRETCH_BLOCKS * BLOCK_COLUMNS,
    MAX_LEVEL = 4095, /* the largest integer that stands for a weight */
    PAGE_POSITIONS = 64,
    HEAD_ALIGNMENT = 32,
    MAX_ATTENTION_ROWS = 16,
};

/* One token's input over one stretch. */
typedef struct {
    alignas(LINE_BYTES) int16_t codes[STRETCH_COLUMNS]; /* each quad in the order 0, 2, 1, 3 */
    float scales[STRETCH_BLOCKS / RUN_BLOCKS];
    float sums[STRETCH_BLOCKS]; /* of the rounded input from the start of a run to the end of each block */
} input_stretch;

/* The input of a projection, in the forms that its matrices need. */
typedef struct {
    uint32_t tokens;
    const float *column_scales; /* the matrix's, or NULL */
    float *floats;              /* [tokens, stride], zero past the last column */
    size_t stride;
    input_stretch *stretches; /* [stretch, tokens] */
} matrix_input;

typedef struct {
    const matrix_layout *layout;
    const uint8_t *data;
} cpu_matrix;

/* One head of one layer in a cache made of pages. At `offset` in each page lie its keys, as [head_size,
 * PAGE_POSITIONS], and then its values, as [PAGE_POSITIONS, value_stride()]. */
typedef struct {
    uint8_t *const *pages;
    size_t offset;
    uint32_t head_size;
    cache_kind kind;
} cached_head;

static inline size_t value_stride(uint32_t head_size) {
    return (head_size + HEAD_ALIGNMENT - 1) / HEAD_ALIGNMENT * HEAD_ALIGNMENT;
}

static inline size_t cache_element_bytes(cache_kind kind) {
    return kind == CACHE_F32 ? sizeof(float) : sizeof(uint16_t);
}

typedef struct {
    const float *query; /* already scaled */
    float *out;
    uint32_t visible; /* the positions that it attends to */
} attention_row;

typedef struct {
    host_math math;

    /* Copies a row of `columns`, normalized or scaled as its matrices ask, to input->floats, and rounds it if `round`
     * is set. */
    void (*prepare)(const decoder_shape *shape, const projection *what, const float *row, uint32_t columns, bool round,
                    const matrix_input *input, uint32_t token);
    /* out[token][16] = one panel's rows times each token's input. */
    void (*multiply)(const cpu_matrix *matrix, uint32_t panel, const matrix_input *input, float *out);
    /* values = activation(values), times `factors` unless that is NULL. `count` is a multiple of 16. */
    void (*activate)(activation function, float *values, const float *factors, size_t count);

    void (*remember)(const cached_head *head, uint32_t position, const float *key, const float *value);
    /* At most MAX_ATTENTION_ROWS rows, in order of `visible`. */
    void (*attend)(const cached_head *head, const attention_row *rows, uint32_t count);
} cpu_kernels;

extern const cpu_kernels portable_kernels, avx2_kernels, avx512_kernels;
