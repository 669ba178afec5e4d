#include "format/export/repack.h"

#include "common/vectorize.h"
#include "format/foreign.h"

#include <stdlib.h>
#include <string.h>

enum { OCTET = 8, TILE = 32 };

/* Closes the gaps between eight fields, a byte each: in pairs, then in fours, then all. They then fill `bits` bytes. */
static uint64_t squeeze(uint64_t fields, uint32_t bits) {
    fields = (fields & 0x00ff00ff00ff00ff) | (fields & 0xff00ff00ff00ff00) >> (8 - bits);
    fields = (fields & 0x0000ffff0000ffff) | (fields & 0xffff0000ffff0000) >> 2 * (8 - bits);
    return (fields & 0x00000000ffffffff) | (fields & 0xffffffff00000000) >> 4 * (8 - bits);
}

static void pack_row(const uint8_t *fields, size_t count, uint32_t bits, uint8_t *stream, size_t stream_bytes) {
    size_t first = 0, at = 0;
    uint64_t octet;
    /* Moves of a constant size are far faster, and the next one overwrites the excess. */
    for (; first + OCTET <= count && at + sizeof octet <= stream_bytes; first += OCTET, at += bits) {
        memcpy(&octet, fields + first, sizeof octet);
        octet = squeeze(octet, bits);
        memcpy(stream + at, &octet, sizeof octet);
    }
    memset(stream + at, 0, stream_bytes - at);
    for (; first < count; first++)
        stream_put_field(stream, first, bits, fields[first]);
}

void pack_rows(const uint8_t *fields, size_t rows, size_t columns, uint32_t bits, uint32_t *words) {
    size_t row_words = stream_words(columns, bits);
#pragma omp parallel for
    for (size_t row = 0; row < rows; row++)
        pack_row(fields + row * columns, columns, bits, (uint8_t *)(words + row * row_words),
                 row_words * sizeof *words);
}

/* The band of TILE rows from `top` on, whose lines stay in the cache while it is read across. */
ALWAYS_INLINE void transpose_band(const uint8_t *in, size_t rows, size_t columns, size_t top, size_t size,
                                  uint8_t *out) {
    for (size_t column = 0; column < columns; column++)
        for (size_t row = top; row < MIN_OF(top + TILE, rows); row++)
            memcpy(out + (column * rows + row) * size, in + (row * columns + column) * size, size);
}

static void transpose_bytes(const uint8_t *in, size_t rows, size_t columns, uint8_t *out) {
#pragma omp parallel for
    for (size_t top = 0; top < rows; top += TILE)
        transpose_band(in, rows, columns, top, 1, out);
}

void transpose_words(const void *in, size_t rows, size_t columns, void *out) {
#pragma omp parallel for
    for (size_t top = 0; top < rows; top += TILE)
        transpose_band(in, rows, columns, top, sizeof(uint32_t), out);
}

void pack_columns(const uint8_t *fields, size_t rows, size_t columns, uint32_t bits, uint32_t *words) {
    uint8_t *transposed = must_resize(NULL, rows, columns);
    transpose_bytes(fields, rows, columns, transposed);
    pack_rows(transposed, columns, rows, bits, words);
    free(transposed);
}

void fill_codes(const unpacked_layer *layer, const export_part *part, void *out) {
    memcpy(out, layer->codes, part->shape.elements);
}

void fill_signed_bytes(const unpacked_layer *layer, const export_part *part, void *out) {
    const uint8_t *codes = layer->codes;
    uint8_t *bytes = out;
    size_t count = part->shape.elements;
#pragma omp parallel for simd
    for (size_t i = 0; i < count; i++)
        bytes[i] = codes[i] ^ 0x80;
}

void fill_scales(const unpacked_layer *layer, const export_part *part, void *out) {
    dtype_from_floats(part->type, layer->scales, part->shape.elements, out);
}
