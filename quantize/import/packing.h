/* The ways in which other libraries pack a matrix of codes, and their undoing. */
#pragma once

#include "quantize/source_tensor.h"

/* A stream is a run of fields, low bits first. Unless its name says signed, a code is stored as we store it. */
typedef enum {
    PACKED_ROWS,           /* [rows, any]: each row is a stream */
    PACKED_SIGNED_BYTES,   /* [rows, columns] */
    PACKED_SIGNED_NIBBLES, /* [rows, columns / 2], the low one first */
    PACKED_ROWS_ABREAST,   /* [words, rows]: the same streams, but each word stands beside those of the other rows */
    PACKED_AWQ,            /* [columns, rows / 8] */
    PACKED_HIGH_FIRST,     /* nibbles, with no regard to where a row ends */
    PACKED_SLABS,          /* the first codes fill the lowest field of every byte, the next ones the field above it */
    PACKED_TILES,          /* tinygemm's [rows / 8, columns / (32 * words), 32, words] */
} packing;

/* Whoever fills this in has checked that the tensor's shape fits the rest. */
typedef struct {
    const source_tensor *tensor;
    packing packing;
    uint32_t bits, rows, columns;
} packed_codes;

enum { UNPACK_OVERRUN_BYTES = 8 };

/* From one unpacked row to the next. What follows a row's last code is unspecified. */
static inline size_t unpacked_stride(const packed_codes *packed) {
    return ROUND_UP((size_t)packed->columns, BLOCK_COLUMNS);
}

/* Gives each code a byte, in which a signed one is raised by 2^(bits-1). `raw` holds the tensor, and may be read
 * UNPACK_OVERRUN_BYTES past its end. */
void unpack_codes(const packed_codes *packed, const uint8_t *raw, uint8_t *codes);
