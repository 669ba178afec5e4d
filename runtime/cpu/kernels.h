/* The CPU's kernels: one source, compiled once for each instruction set. They neither allocate nor start threads.
 *
 * Integer codes are multiplied as bytes, by inputs that are rounded to bytes too. One rounding is a term. A coarse
 * row has one term; a fine row has a second, which holds what the first one left (docs/performance.md). */
#pragma once

#include "common/memory.h"
#include "runtime/cpu/byte_table.h"
#include "runtime/host_math.h"

enum {
    RUN_BLOCKS = 4, /* of a term, whose products are summed as integers */
    HALF_RUN_BLOCKS = RUN_BLOCKS / 2,
    RUN_COLUMNS = RUN_BLOCKS * BLOCK_COLUMNS,
    MAX_RUN_CHAINS = 2 * RUN_BLOCKS,
    BAND_PANELS = 4, /* that share one read of the input */
    BAND_ROWS = BAND_PANELS * PANEL_ROWS,
    MAX_BANDS = 2,
    MAX_STREAMED_TERMS = 16, /* more share one unpacking of the weights */
};

/* A run's values are summed over each of these. */
enum { FIRST_HALF, SECOND_HALF, WHOLE_RUN, RUN_SUMS };

/* One term over one run. A chain is a block of it, or half of one. A value is code * its chain's factor * scale. */
typedef struct {
    alignas(LINE_BYTES) int8_t codes[RUN_COLUMNS];
    int32_t factors[MAX_RUN_CHAINS];
    float scale;
    float block_sums[RUN_BLOCKS]; /* in units of the scale */
    float sums[RUN_SUMS];
} term_run;

/* Where products are summed in 16 bits, wide weights need terms with shorter chains than narrow ones do. */
typedef enum { FOR_NARROW_WEIGHTS, FOR_WIDE_WEIGHTS, TERM_FORMS } term_form;

/* What six-bit floats take in place of terms: a block of a token's input, as code * step. */
typedef struct {
    int16_t codes[BLOCK_COLUMNS]; /* of each quad, the even columns and then the odd ones */
    float step;
} short_block;

/* The input of a projection, in the forms that its matrices need. */
typedef struct {
    uint32_t tokens;
    row_range coarse;
    uint32_t fine_table_tokens;   /* the first ones, which also meet the rest of a table */
    const float *column_scales;   /* the matrix's, or NULL */
    const uint32_t *column_order; /* likewise */
    bool rotates;
    input_kind rounding;
    float *floats; /* [tokens, stride], zero past the last column */
    size_t stride;
    term_run *runs[TERM_FORMS]; /* [run, term], or NULL. The first terms of all tokens precede the second ones. */
    short_block *shorts;        /* [token, block], or NULL */
} matrix_input;

static inline uint32_t term_count(const matrix_input *input) {
    return 2 * input->tokens - (input->coarse.end - input->coarse.first);
}

/* 0 for a coarse row. */
static inline uint32_t second_term(const matrix_input *input, uint32_t token) {
    if (token < input->coarse.first) return input->tokens + token;
    return token < input->coarse.end ? 0 : term_count(input) - (input->tokens - token);
}

typedef struct {
    const matrix_layout *layout;
    const uint8_t *data;
    byte_table table, table_rest; /* for CODES_TABLE */
} cpu_matrix;

/* Up to BAND_PANELS panels of a matrix. */
typedef struct {
    const cpu_matrix *matrix;
    row_range panels;
    float *out; /* [token][BAND_ROWS], with room for a row for each term */
} cpu_band;

enum {
    PAGE_POSITIONS = 64,
    SLICE_PAGES = 4,
    SLICE_POSITIONS = SLICE_PAGES * PAGE_POSITIONS, /* that get a softmax of their own, so that threads can share */
    HEAD_ALIGNMENT = 32,
    MAX_ATTENTION_ROWS = 24,
};

/* One head of one cache, which is made of pages. At `offset` in each page lie its keys, as [head_size, PAGE_POSITIONS],
 * and then its values, as [PAGE_POSITIONS, value_stride()]. Under CACHE_INT8 the keys' and the values' scales follow.
 */
typedef struct {
    uint8_t *const *pages;
    size_t offset;
    uint32_t head_size;
    cache_kind kind;
} cached_head;

static inline size_t value_stride(uint32_t head_size) {
    return ROUND_UP(head_size, HEAD_ALIGNMENT);
}

static inline size_t page_scale_offset(uint32_t head_size, cache_kind kind) {
    return (head_size + value_stride(head_size)) * PAGE_POSITIONS * cache_element_bytes(kind);
}

static inline size_t head_page_bytes(uint32_t head_size, cache_kind kind) {
    return page_scale_offset(head_size, kind) + (kind == CACHE_INT8 ? sizeof(float[2][PAGE_POSITIONS]) : 0);
}

/* Queries that read the same cached head. */
typedef struct {
    alignas(LINE_BYTES) float queries[MAX_ATTENTION_ROWS][MAX_HEAD_SIZE]; /* already scaled */
    row_range visible[MAX_ATTENTION_ROWS]; /* the positions that each attends to; neither end ever falls */
    float slopes[MAX_ATTENTION_ROWS];      /* of ALiBi */
    float score_cap;
    uint32_t count;
} attention_rows;

/* One row's attention over some positions is a partial: value_stride() weighted sums, and then these. */
enum { PARTIAL_PEAK, PARTIAL_WEIGHT, PARTIAL_EXTRAS = LINE_BYTES / sizeof(float) };

static inline size_t partial_floats(uint32_t head_size) {
    return value_stride(head_size) + PARTIAL_EXTRAS;
}

typedef struct {
    host_math math;
    uint32_t narrow_bits; /* the most that narrow weights have */

    /* Copies a row of `columns`, changed as its matrices ask, to input->floats, and rounds it to terms. */
    void (*prepare)(const decoder_shape *shape, const projection *what, const float *row, uint32_t columns,
                    const matrix_input *input, uint32_t token);
    /* Multiplies the rows of one or two bands by each token's input. A token's result does not depend on the others.
     * Up to MAX_STREAMED_TERMS, two bands are read in turns: if they lie far apart, memory then delivers more. */
    void (*multiply)(const cpu_band *bands, size_t count, const matrix_input *input);
    /* values = limit * tanh(values / limit). `count` is a multiple of 16. */
    void (*cap)(float limit, float *values, size_t count);

    /* Norms a head, turns it by RoPE and multiplies it by `scale`. `angles` are the cosines and the sines, or NULL. */
    void (*turn)(const decoder_shape *shape, norm_vectors norm, const float *angles, float scale, const float *head,
                 float *out);
    void (*remember)(const cached_head *head, uint32_t position, const float *key, const float *value);
    /* Writes each row's partial over one slice. */
    void (*attend)(const cached_head *head, const attention_rows *rows, uint32_t slice, float *partials);
    /* Adds the partials of a later slice to those of the ones before. */
    void (*merge)(uint32_t head_size, uint32_t rows, const float *later, float *partials);
} cpu_kernels;

static inline bool takes_terms(encoding stored) {
    return !encoding_is_float(stored) && stored.codes != CODES_MINIFLOAT;
}

static inline bool takes_shorts(encoding stored) {
    return stored.codes == CODES_MINIFLOAT && stored.bits == 6;
}

static inline term_form form_for(uint32_t narrow_bits, encoding stored) {
    return (stored.codes == CODES_TABLE ? 8 : stored.bits) > narrow_bits ? FOR_WIDE_WEIGHTS : FOR_NARROW_WEIGHTS;
}

extern const cpu_kernels portable_kernels, avx2_kernels, avx512_kernels, neon_dot_kernels;
