#include "quantize/source_matrix.h"

#include "common/half.h"

#include <assert.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Enough bands to share out, each large enough to be worth a checksum and small enough for the cache. */
enum { WANTED_BANDS = 16, MIN_BAND_WEIGHTS = 1 << 16, MAX_BAND_WEIGHTS = 1 << 19 };

/* Slices that lie abreast take turns in each row of the source. */
static bool read_transposed(source_matrix *matrix, uint32_t slice, qerror *err) {
    size_t abreast = slices_abreast(matrix->tensor), run = matrix->layout->rows * matrix->source->type->bytes;
    size_t bytes = run * matrix->layout->columns;
    matrix->transposed = must_resize(NULL, bytes, 1);
    if (abreast == 1) return source_read(matrix->source, matrix->offset, matrix->transposed, bytes, err);
    uint64_t start = matrix->offset - slice % abreast * (bytes - run);
    for (size_t done = 0; done < bytes; done += run)
        if (!source_read(matrix->source, start + done * abreast, matrix->transposed + done, run, err)) return false;
    return true;
}

bool source_matrix_open(source_matrix *matrix, const inventory *stock, size_t index, uint32_t slice, qerror *err) {
    const inventory_item *item = &stock->items[index];
    const qtensor *tensor = &stock->tensors[index];
    *matrix = (source_matrix){item->source, tensor, &tensor->layout, item->normalizes_rows,
                              .offset = slice * (item->source->bytes / tensor->slices)};
    return !tensor->transposed || item->source->coded || read_transposed(matrix, slice, err);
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

/* Each read takes as many rows as follow each other in the source. */
static bool read_rows(const source_matrix *matrix, uint32_t first, uint32_t end, uint8_t *raw, qerror *err) {
    size_t row_bytes = matrix->layout->columns * matrix->source->type->bytes;
    for (uint32_t row = first, count; row < end; row += count, raw += count * row_bytes) {
        uint32_t start = source_row_of(matrix->tensor, row);
        for (count = 1; row + count < end && source_row_of(matrix->tensor, row + count) == start + count;)
            count++;
        if (!source_read(matrix->source, matrix->offset + start * row_bytes, raw, count * row_bytes, err)) return false;
    }
    return true;
}

static bool read_panel(const source_matrix *matrix, uint32_t first_row, uint8_t *raw, qerror *err) {
    const matrix_layout *layout = matrix->layout;
    size_t size = matrix->source->type->bytes, rows = MIN_OF(PANEL_ROWS, layout->rows - first_row);
    size_t row_bytes = layout->columns * size;
    if (!matrix->transposed) return read_rows(matrix, first_row, first_row + (uint32_t)rows, raw, err);
    assert(!matrix->tensor->source_order.head_size);
    for (size_t column = 0; column < layout->columns; column++) {
        const uint8_t *from = matrix->transposed + (column * layout->rows + first_row) * size;
        uint8_t *to = raw + column * size;
        for (size_t row = 0; row < rows; row++, from += size, to += row_bytes)
            size == 4 ? memcpy(to, from, 4) : memcpy(to, from, 2);
    }
    return true;
}

/* As torch.nn.functional.normalize() does. */
static void normalize_row(float *values, size_t columns) {
    double squares = 0;
    for (size_t i = 0; i < columns; i++)
        squares += (double)values[i] * values[i];
    float length = (float)fmax(sqrt(squares), 1e-12);
    for (size_t i = 0; i < columns; i++)
        values[i] /= length;
}

static void widen_row(const source_matrix *matrix, const uint8_t *panel, uint32_t row, float *values) {
    size_t columns = matrix->layout->columns;
    dtype_to_floats(matrix->source->type, panel + row % PANEL_ROWS * columns * matrix->source->type->bytes, columns,
                    values);
    if (matrix->normalizes_rows) normalize_row(values, columns);
}

bool source_matrix_read(const source_matrix *matrix, uint32_t first_row, uint32_t count, float *values, qerror *err) {
    size_t columns = matrix->layout->columns;
    atomic_bool failed = false;
#pragma omp parallel
    {
        uint8_t *raw = must_resize(NULL, PANEL_ROWS * columns, matrix->source->type->bytes);
        qerror own;
#pragma omp for
        for (uint32_t first = 0; first < count; first += PANEL_ROWS) {
            bool ok = read_panel(matrix, first_row + first, raw, &own);
            if (!ok && !atomic_exchange(&failed, true)) *err = own;
            for (uint32_t row = first; ok && row < MIN_OF(first + PANEL_ROWS, count); row++)
                widen_row(matrix, raw, row, values + row * columns);
        }
        free(raw);
    }
    return !atomic_load(&failed);
}

bool band_read_row(band_reader *reader, uint32_t row, qerror *err) {
    const source_tensor *source = reader->matrix->source;
    size_t columns = reader->matrix->layout->columns;
    if (row % PANEL_ROWS == 0 && !read_panel(reader->matrix, row, reader->raw, err)) return false;
    widen_row(reader->matrix, reader->raw, row, reader->values);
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
