#include "quantize/source_matrix.h"

#include "common/half.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Enough bands to share out, each large enough to be worth a checksum and small enough for the cache. */
enum { WANTED_BANDS = 16, MIN_BAND_WEIGHTS = 1 << 16, MAX_BAND_WEIGHTS = 1 << 19 };

bool source_matrix_open(source_matrix *matrix, const source_tensor *source, const qtensor *tensor, uint32_t slice,
                        qerror *err) {
    uint64_t slice_bytes = source->bytes / tensor->slices;
    *matrix = (source_matrix){source, &tensor->layout, .offset = slice * slice_bytes};
    if (!tensor->transposed) return true;
    matrix->transposed = must_resize(NULL, slice_bytes, 1);
    return source_read(source, matrix->offset, matrix->transposed, slice_bytes, err);
}

void source_matrix_close(source_matrix *matrix) {
    free(matrix->transposed);
}

uint32_t band_panels(const matrix_layout *layout) {
    size_t weights = (size_t)layout->rows * layout->columns / WANTED_BANDS;
    weights = MIN_OF(MAX_OF(weights, MIN_BAND_WEIGHTS), MAX_BAND_WEIGHTS);
    return (uint32_t)MAX_OF(weights / ((size_t)PANEL_ROWS * layout->columns), 1);
}

uint32_t band_count(const matrix_layout *layout) {
    return DIV_UP(layout->panels, band_panels(layout));
}

bool check_is_finite(const source_tensor *source, float largest, qerror *err) {
    return isfinite(largest) || fail(err, "%s: the tensor %s holds %s; the checkpoint is damaged", source->file->path,
                                     source->name, isnan(largest) ? "a NaN" : "an infinity");
}

static bool read_panel(const source_matrix *matrix, uint32_t first_row, uint8_t *raw, qerror *err) {
    const matrix_layout *layout = matrix->layout;
    size_t size = matrix->source->type->bytes, rows = MIN_OF(PANEL_ROWS, layout->rows - first_row);
    size_t row_bytes = layout->columns * size;
    if (!matrix->transposed)
        return source_read(matrix->source, matrix->offset + first_row * row_bytes, raw, rows * row_bytes, err);
    for (size_t column = 0; column < layout->columns; column++) {
        const uint8_t *from = matrix->transposed + (column * layout->rows + first_row) * size;
        uint8_t *to = raw + column * size;
        for (size_t row = 0; row < rows; row++, from += size, to += row_bytes)
            size == 4 ? memcpy(to, from, 4) : memcpy(to, from, 2);
    }
    return true;
}

bool band_read_row(band_reader *reader, uint32_t row, qerror *err) {
    const source_tensor *source = reader->matrix->source;
    size_t columns = reader->matrix->layout->columns;
    if (row % PANEL_ROWS == 0 && !read_panel(reader->matrix, row, reader->raw, err)) return false;
    dtype_to_floats(source->type, reader->raw + row % PANEL_ROWS * columns * source->type->bytes, columns,
                    reader->values);
    reader->largest = largest_magnitude(reader->values, columns);
    return check_is_finite(source, reader->largest, err);
}

bool for_each_band(const source_matrix *matrix, size_t scratch_bytes, band_step *step, const void *context,
                   qerror *err) {
    const matrix_layout *layout = matrix->layout;
    uint32_t bands = band_count(layout), band_rows = band_panels(layout) * PANEL_ROWS;
    size_t columns = (size_t)layout->blocks * BLOCK_COLUMNS;
    atomic_bool failed = false;
#pragma omp parallel if (bands > 1)
    {
        band_reader reader = {matrix, .values = must_resize(NULL, columns, sizeof(float)),
                              .scratch = must_alloc(scratch_bytes, 1),
                              .raw = must_resize(NULL, PANEL_ROWS * columns, matrix->source->type->bytes)};
        qerror own;
#pragma omp for schedule(dynamic) nowait
        for (uint32_t band = 0; band < bands; band++) {
            reader.band = band;
            reader.first_row = band * band_rows;
            reader.end_row = MIN_OF(reader.first_row + band_rows, layout->rows);
            if (!atomic_load(&failed) && !step(context, &reader, &own) && !atomic_exchange(&failed, true)) *err = own;
        }
        free(reader.values);
        free(reader.scratch);
        free(reader.raw);
    }
    return !atomic_load(&failed);
}
