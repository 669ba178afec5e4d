/* The arrangements of codes and scales that several export targets share. */
#pragma once

#include "format/export/plan.h"

static inline size_t stream_words(size_t fields, uint32_t bits) {
    return DIV_UP(fields * bits, 32);
}

/* Turns each row of bytes into a stream of fields (format/foreign.h) of stream_words() words. */
void pack_rows(const uint8_t *fields, size_t rows, size_t columns, uint32_t bits, uint32_t *words);

/* The same for each column. */
void pack_columns(const uint8_t *fields, size_t rows, size_t columns, uint32_t bits, uint32_t *words);

/* `rows` and `columns` are those of `in`. */
void transpose_words(const void *in, size_t rows, size_t columns, void *out);

/* These are export_fill functions. */
void fill_codes(const unpacked_layer *layer, const export_part *part, void *out);
void fill_signed_bytes(const unpacked_layer *layer, const export_part *part, void *out); /* of 8-bit uniform codes */
void fill_scales(const unpacked_layer *layer, const export_part *part, void *out);
