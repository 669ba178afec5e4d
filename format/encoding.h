/* How a matrix is stored (SPEC.md, "Matrices"): what its codes mean, how they are scaled, and where each byte lies.
 *
 *   matrix   a prefix of tables, then one panel for every 16 rows
 *   panel    the scales of all its groups, then one block for every 32 columns
 *   block    64-byte lines, in each of which the little-endian word r belongs to row r
 */
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>

enum {
    PANEL_ROWS = 16,
    BLOCK_COLUMNS = 32,
    LINE_BYTES = 64,
    QUAD_COLUMNS = 4, /* integer codes travel in fours, one to each byte of a row's word */
    BLOCK_QUADS = BLOCK_COLUMNS / QUAD_COLUMNS,
    TABLE_BITS = 4,
    TABLE_ENTRIES = 1 << TABLE_BITS,
    MIN_CODEBOOK_BITS = 2,
    MAX_CODEBOOK_BITS = 5,
    MAX_CODEBOOK_ENTRIES = 1 << MAX_CODEBOOK_BITS,
    CODEBOOK_REACH = 32, /* a codebook's levels are whole numbers from minus this to below this */
    SHIFTS = 8,
    LOWEST_SHIFT = -3,
    LOWEST_ZERO_SHIFT = -127,
    NESTED_MAP_ENTRIES = 256,
    NESTED_RUN = 256, /* consecutive groups, counted along the rows, that share a second-level scale */
    MAX_MATRIX_SIDE = 1 << 24,
};

typedef enum {
    CODES_F32,
    CODES_F16,
    CODES_BF16,
    CODES_UNIFORM,   /* (code - 2^(bits-1)) * scale + offset, for 1 to 8 bits */
    CODES_TABLE,     /* table[code] * scale + offset */
    CODES_CODEBOOK,  /* the same with the format's own table, for 2 to 5 bits */
    CODES_MINIFLOAT, /* a float of 6 or 8 bits, times the scale */
    CODE_KINDS
} code_kind;

typedef enum {
    SCALES_NONE,        /* floats have none */
    SCALES_BF16,        /* a group is 16 scales, one a row */
    SCALES_BF16_OFFSET, /* 16 words: the scale in the low half, the offset in the high half */
    SCALES_F32,
    SCALES_NESTED,     /* 16 bytes, each standing for map[byte] * second-level scale + mean */
    SCALES_BF16_SHIFT, /* 16 scales, whose lowest bits also give the offset, as a whole number of them */
    SCALES_F24_ZERO, /* 16 words: a float's top three bytes, and a byte that gives the offset as a whole number of it */
    SCALES_F32_OFFSET, /* 16 pairs of floats */
    SCALE_KINDS
} scale_kind;

/* What each token's input is rounded to before it meets the matrix. */
typedef enum {
    INPUTS_FLOAT,
    INPUTS_INT8,
    INPUTS_INT8_PROMPT, /* but not when decoding */
    INPUTS_INT8_ASYMMETRIC,
    INPUTS_INT8_OUTLIERS, /* but for magnitudes from OUTLIER_THRESHOLD on */
    INPUTS_FLOAT8,
    INPUT_KINDS
} input_kind;

#define OUTLIER_THRESHOLD 6.0F

extern const char *const code_kind_names[CODE_KINDS];
extern const char *const scale_kind_names[SCALE_KINDS];
extern const char *const input_kind_names[INPUT_KINDS];

typedef struct {
    code_kind codes;
    uint32_t bits;
    scale_kind scales;
    uint32_t group;     /* columns that share a scale: a multiple of 32, or 0 for the whole row */
    bool column_scales; /* the prefix ends with a float for each column, by which its values are multiplied */
    bool rotated;       /* what is stored is each row after rotate_row(), so kernels do the same to their input */
    bool reordered;     /* the prefix ends with a word for each stored column: which of the source's columns it is */
    input_kind inputs;
} encoding;

/* The part of the prefix that goes with SCALES_NESTED; the second-level scales follow it, as floats. */
typedef struct {
    float map[NESTED_MAP_ENTRIES];
    float mean;
} nested_scales;

typedef struct {
    encoding encoding;
    uint32_t rows, columns;
    uint32_t panels, blocks;       /* down the matrix, and across it */
    uint32_t groups, group_blocks; /* in a row; the last group may be short */
    uint32_t group_bytes;          /* the scales of one group of a panel */
    uint32_t block_bytes;
    uint32_t nested_offset; /* in the prefix, after the table if there is one */
    size_t prefix_bytes;
    size_t scale_bytes; /* at the start of each panel */
    size_t panel_bytes;
    size_t bytes;                         /* like the three above, a multiple of 64 */
    float codebook[MAX_CODEBOOK_ENTRIES]; /* the levels of CODES_CODEBOOK, in rising order */
} matrix_layout;

static inline bool encoding_is_float(encoding stored) {
    return stored.codes <= CODES_BF16;
}

/* Under SCALES_BF16_SHIFT, the offset is this many times the scale. A macro serves vectors and device code too. */
#define SHIFT_OF(entry) (((entry) & (SHIFTS - 1)) + LOWEST_SHIFT)

/* Under SCALES_F24_ZERO, the same; and the bits of the scale. */
#define ZERO_SHIFT_OF(entry) (((entry) & 0xff) + LOWEST_ZERO_SHIFT)
#define F24_BITS 0xffffff00U

/* The entry for uniform codes that stand for (code - zero) * scale. The scale has at most 16 significant bits. */
uint32_t zero_point_entry(float scale, uint32_t zero, uint32_t bits);

bool encoding_equals(encoding a, encoding b);

/* Whether two matrices can share one preparation of their input. */
static inline bool encodings_prepare_alike(encoding a, encoding b) {
    return a.rotated == b.rotated && a.reordered == b.reordered && a.inputs == b.inputs;
}

/* The encoding of CODES_F32, CODES_F16 or CODES_BF16. */
encoding encoding_of_floats(code_kind codes);

/* Fails on an encoding or a shape that the format does not allow. */
bool matrix_layout_init(matrix_layout *layout, encoding stored, uint64_t rows, uint64_t columns, qerror *err);

/* Where a panel starts, from the start of the matrix. */
static inline size_t panel_offset(const matrix_layout *layout, uint32_t panel) {
    return layout->prefix_bytes + panel * layout->panel_bytes;
}

/* Where the column scales or the columns' order start in the prefix; its end if it has neither. */
size_t column_scale_offset(const matrix_layout *layout);

/* NULL if there are none. Kernels multiply their input by these, and then take no notice of them. */
static inline const float *matrix_column_scales(const matrix_layout *layout, const uint8_t *matrix) {
    return layout->encoding.column_scales ? (const float *)(const void *)(matrix + column_scale_offset(layout)) : NULL;
}

/* NULL if the columns lie in the source's order. A reader takes an entry past the last column as the last. */
static inline const uint32_t *matrix_column_order(const matrix_layout *layout, const uint8_t *matrix) {
    return layout->encoding.reordered ? (const uint32_t *)(const void *)(matrix + column_scale_offset(layout)) : NULL;
}

/* An integer code is cut into planes of 8, 4, 2 and 1 bits: those that add up to its width, the widest holding its
 * lowest bits. A block stores them in that order, and a plane of p bits takes p lines. So the bits of the code and
 * the lines of the block that precede a plane are the same number. These are macros so that device code can use them.
 */
#define PLANE_START(bits, plane) ((bits) & ~(2 * (plane) - 1))
#define PLANE_LINE(bits, plane, quad) (PLANE_START(bits, plane) + (quad) * (plane) / 8)
#define PLANE_SHIFT(plane, quad) ((quad) * (plane) % 8)
#define PLANE_MASK(plane) (0x01010101U * ((1U << (plane)) - 1))
