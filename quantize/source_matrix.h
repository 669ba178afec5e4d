/* Reads the rows of a checkpoint's matrix as floats, in the order in which they are stored, and shares them out
 * among threads. */
#pragma once

#include "quantize/inventory.h"

typedef struct {
    const source_tensor *source;
    const qtensor *tensor;
    const matrix_layout *layout;
    bool normalizes_rows;
    uint64_t offset;     /* of the slice, in the tensor */
    uint8_t *transposed; /* the whole slice, if the source holds it as [columns, rows] */
} source_matrix;

/* One slice of an item. Close it either way. */
bool source_matrix_open(source_matrix *matrix, const inventory *stock, size_t index, uint32_t slice, qerror *err);
void source_matrix_close(source_matrix *matrix);

/* Rows from the start of a panel on, one after another. They may hold weights that are not finite. */
bool source_matrix_read(const source_matrix *matrix, uint32_t first_row, uint32_t count, float *values, qerror *err);

/* A band is the whole panels that one thread takes at a time. Bands depend on the matrix alone. */
uint32_t band_panels(const matrix_layout *layout);
uint32_t band_count(const matrix_layout *layout);

typedef struct {
    const source_matrix *matrix;
    uint32_t band, first_row, end_row;
    float *values, largest; /* the row last read, with room for its padding, and its largest_magnitude() */
    void *scratch;          /* the thread's own; zeroed before its first band */
    uint8_t *raw;
} band_reader;

/* Rows must come in order, from the band's first. Fails on a weight that is not finite. */
bool band_read_row(band_reader *reader, uint32_t row, qerror *err);

typedef bool band_step(const void *context, band_reader *reader, qerror *err);

bool for_each_band(const source_matrix *matrix, size_t scratch_bytes, band_step *step, const void *context,
                   qerror *err);

/* Fails, naming the tensor, unless its largest magnitude is finite. */
bool check_is_finite(const source_tensor *source, float largest, qerror *err);
