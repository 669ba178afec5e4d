#include "quantize/stream.h"

#include "common/half.h"
#include "quantize/method.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A band is the panels that one thread encodes and writes at a time, and becomes one chunk. Its size depends on the
 * matrix alone: enough bands to share out, each large enough to be worth a checksum and small enough for the cache. */
enum { WANTED_BANDS = 16, MIN_BAND_WEIGHTS = 1 << 16, MAX_BAND_WEIGHTS = 1 << 19 };

enum { PIECE_ELEMENTS = 1 << 17 }; /* of a plain tensor */

typedef struct {
    qwriter *writer;
    const source_tensor *source;
    const qtensor *tensor;
    row_encoder encoder;
    uint64_t source_offset, file_offset; /* of this slice */
    uint8_t *transposed;                 /* the whole slice, if the source holds it as [columns, rows] */
    float *group_peaks;
    error_sums *band_sums;
    progress *bar;
} matrix_job;

typedef struct {
    uint8_t *raw; /* one panel's rows, in the source's dtype */
    row_buffers row;
    uint8_t *band;
} band_scratch;

typedef bool band_step(const matrix_job *job, uint32_t band, band_scratch *scratch, qerror *err);

static uint32_t band_panels(const matrix_layout *layout) {
    size_t weights = (size_t)layout->rows * layout->columns / WANTED_BANDS;
    weights = MIN_OF(MAX_OF(weights, MIN_BAND_WEIGHTS), MAX_BAND_WEIGHTS);
    return (uint32_t)MAX_OF(weights / ((size_t)PANEL_ROWS * layout->columns), 1);
}

static uint32_t band_count(const matrix_layout *layout) {
    return DIV_UP(layout->panels, band_panels(layout));
}

typedef struct {
    uint32_t first, end;
} row_range;

static row_range band_rows(const matrix_layout *layout, uint32_t band) {
    uint32_t rows = band_panels(layout) * PANEL_ROWS;
    return (row_range){band * rows, MIN_OF((band + 1) * rows, layout->rows)};
}

static bool check_magnitude(const source_tensor *source, float largest, float limit, const char *scheme_text,
                            qerror *err) {
    if (largest <= limit) return true;
    if (isfinite(largest))
        return fail(err, "%s: the tensor %s has a weight of size %g, too large for %s; give it the scheme none",
                    source->file->path, source->name, largest, scheme_text);
    return fail(err, "%s: the tensor %s holds %s; the checkpoint is damaged", source->file->path, source->name,
                isnan(largest) ? "a NaN" : "an infinity");
}

static bool read_panel(const matrix_job *job, uint32_t first_row, uint8_t *raw, qerror *err) {
    const matrix_layout *layout = job->encoder.layout;
    size_t size = job->source->type->bytes, rows = MIN_OF(PANEL_ROWS, layout->rows - first_row);
    size_t row_bytes = layout->columns * size;
    if (!job->transposed)
        return input_read(job->source->file, job->source_offset + first_row * row_bytes, raw, rows * row_bytes, err);
    for (size_t column = 0; column < layout->columns; column++) {
        const uint8_t *from = job->transposed + (column * layout->rows + first_row) * size;
        uint8_t *to = raw + column * size;
        for (size_t row = 0; row < rows; row++, from += size, to += row_bytes)
            size == 4 ? memcpy(to, from, 4) : memcpy(to, from, 2);
    }
    return true;
}

/* Fills scratch->row.values. Rows must come in order, from the first of a panel. */
static bool read_row(const matrix_job *job, uint32_t row, band_scratch *scratch, qerror *err) {
    size_t columns = job->encoder.layout->columns;
    if (row % PANEL_ROWS == 0 && !read_panel(job, row, scratch->raw, err)) return false;
    dtype_to_floats(job->source->type, scratch->raw + row % PANEL_ROWS * columns * job->source->type->bytes, columns,
                    scratch->row.values);
    scratch->row.largest = largest_magnitude(scratch->row.values, columns);
    return check_magnitude(job->source, scratch->row.largest, method_limit(&job->encoder), job->tensor->scheme, err);
}

static bool measure_band(const matrix_job *job, uint32_t band, band_scratch *scratch, qerror *err) {
    const matrix_layout *layout = job->encoder.layout;
    size_t width = (size_t)layout->group_blocks * BLOCK_COLUMNS;
    row_range rows = band_rows(layout, band);
    for (uint32_t row = rows.first; row < rows.end; row++) {
        if (!read_row(job, row, scratch, err)) return false;
        float *peaks = job->group_peaks + (size_t)row * layout->groups;
        for (size_t first = 0; first < layout->columns; first += width)
            *peaks++ = largest_magnitude(scratch->row.values + first, MIN_OF(width, layout->columns - first));
    }
    return true;
}

static bool encode_band(const matrix_job *job, uint32_t band, band_scratch *scratch, qerror *err) {
    const matrix_layout *layout = job->encoder.layout;
    row_range rows = band_rows(layout, band);
    size_t bytes = DIV_UP(rows.end - rows.first, PANEL_ROWS) * layout->panel_bytes;
    error_sums sums = {0};
    memset(scratch->band, 0, bytes);
    for (uint32_t row = rows.first; row < rows.end; row++) {
        if (!read_row(job, row, scratch, err)) return false;
        uint8_t *panel = scratch->band + (row - rows.first) / PANEL_ROWS * layout->panel_bytes;
        encode_row(&job->encoder, row, &scratch->row, panel, &sums);
    }
    job->band_sums[band] = sums;
    progress_advance(job->bar, (uint64_t)(rows.end - rows.first) * layout->columns * job->source->type->bytes);
    uint64_t offset = job->file_offset + panel_offset(layout, rows.first / PANEL_ROWS);
    return qwriter_put(job->writer, offset, scratch->band, bytes, err);
}

static bool for_each_band(const matrix_job *job, band_step *step, qerror *err) {
    const matrix_layout *layout = job->encoder.layout;
    uint32_t bands = band_count(layout);
    size_t columns = (size_t)layout->blocks * BLOCK_COLUMNS;
    atomic_bool failed = false;
#pragma omp parallel if (bands > 1)
    {
        band_scratch scratch = {
            .raw = must_resize(NULL, PANEL_ROWS * columns, job->source->type->bytes),
            .row.values = must_resize(NULL, columns, sizeof(float)),
            .row.decoded = must_resize(NULL, columns, sizeof(float)),
            .row.codes = must_alloc(columns, sizeof(float)),
            .band = must_resize(NULL, band_panels(layout), layout->panel_bytes),
        };
        qerror own;
#pragma omp for schedule(dynamic) nowait
        for (uint32_t band = 0; band < bands; band++)
            if (!atomic_load(&failed) && !step(job, band, &scratch, &own) && !atomic_exchange(&failed, true))
                *err = own;
        free(scratch.raw);
        free(scratch.row.values);
        free(scratch.row.decoded);
        free(scratch.row.codes);
        free(scratch.band);
    }
    return !atomic_load(&failed);
}

static bool stream_slice(matrix_job *job, uint8_t *prefix, error_sums *total, qerror *err) {
    const matrix_layout *layout = job->encoder.layout;
    if (job->transposed && !input_read(job->source->file, job->source_offset, job->transposed,
                                       job->source->bytes / job->tensor->slices, err))
        return false;
    if (job->group_peaks && !for_each_band(job, measure_band, err)) return false;
    memset(prefix, 0, layout->prefix_bytes);
    matrix_write_prefix(layout, job->group_peaks, prefix);
    if (!qwriter_put(job->writer, job->file_offset, prefix, layout->prefix_bytes, err) ||
        !for_each_band(job, encode_band, err))
        return false;
    for (uint32_t band = 0; band < band_count(layout); band++) {
        total->signal += job->band_sums[band].signal;
        total->noise += job->band_sums[band].noise;
    }
    return true;
}

static bool stream_matrices(qwriter *writer, const source_tensor *source, method how, qtensor *tensor, progress *bar,
                            qerror *err) {
    const matrix_layout *layout = &tensor->layout;
    uint64_t slice_bytes = source->bytes / tensor->slices;
    uint8_t *prefix = must_alloc(layout->prefix_bytes, 1);
    matrix_job job = {writer, source, tensor, {how, layout, prefix}, .bar = bar};
    job.band_sums = must_alloc(band_count(layout), sizeof *job.band_sums);
    if (tensor->transposed) job.transposed = must_resize(NULL, slice_bytes, 1);
    if (layout->encoding.scales == SCALES_NESTED)
        job.group_peaks = must_resize(NULL, (size_t)layout->rows * layout->groups, sizeof(float));
    error_sums total = {0};
    bool ok = true;
    for (uint32_t slice = 0; ok && slice < tensor->slices; slice++) {
        job.source_offset = source->offset + slice * slice_bytes;
        job.file_offset = tensor->offset + slice * layout->bytes;
        ok = stream_slice(&job, prefix, &total, err);
    }
    tensor->sqnr_db = total.noise > 0 ? 10 * log10(total.signal / total.noise) : INFINITY;
    free(prefix);
    free(job.band_sums);
    free(job.transposed);
    free(job.group_peaks);
    return ok;
}

typedef struct {
    uint8_t raw[PIECE_ELEMENTS * sizeof(uint64_t)];
    float values[PIECE_ELEMENTS];
    size_t count;
} piece;

static bool read_piece(const source_tensor *source, uint64_t first, piece *out, qerror *err) {
    size_t size = source->type->bytes;
    out->count = MIN_OF(PIECE_ELEMENTS, source->shape.elements - first);
    if (!input_read(source->file, source->offset + first * size, out->raw, out->count * size, err)) return false;
    if (source->type->is_float) dtype_to_floats(source->type, out->raw, out->count, out->values);
    return true;
}

static bool stream_plain(qwriter *writer, const source_tensor *source, const qtensor *tensor, progress *bar,
                         qerror *err) {
    /* Other float tensors may be masks, where an infinity is in order. */
    bool is_learned = text_ends_with(source->name, "weight") || text_ends_with(source->name, ".bias");
    piece *part = must_resize(NULL, 1, sizeof *part);
    bool ok = true;
    for (uint64_t first = 0; ok && first < source->shape.elements; first += PIECE_ELEMENTS) {
        ok = read_piece(source, first, part, err) &&
             (!source->type->is_float || !is_learned ||
              check_magnitude(source, largest_magnitude(part->values, part->count), FLT_MAX, tensor->scheme, err));
        size_t bytes = part->count * source->type->bytes, padded = ROUND_UP(bytes, LINE_BYTES);
        memset(part->raw + bytes, 0, padded - bytes);
        ok = ok && qwriter_put(writer, tensor->offset + first * source->type->bytes, part->raw, padded, err);
        progress_advance(bar, bytes);
    }
    free(part);
    return ok;
}

bool stream_tensor(qwriter *writer, const source_tensor *source, method how, qtensor *tensor, progress *bar,
                   qerror *err) {
    return tensor->is_matrix ? stream_matrices(writer, source, how, tensor, bar, err)
                             : stream_plain(writer, source, tensor, bar, err);
}

size_t stream_chunk_count(const qtensor *tensor) {
    if (!tensor->is_matrix) return DIV_UP(tensor->shape.elements, PIECE_ELEMENTS);
    return (size_t)tensor->slices * (band_count(&tensor->layout) + (tensor->layout.prefix_bytes > 0));
}

bool stream_compare(const source_tensor *a, const source_tensor *b, bool *equal, qerror *err) {
    piece *parts = must_resize(NULL, 2, sizeof *parts);
    bool ok = *equal = true;
    for (uint64_t first = 0; ok && *equal && first < a->shape.elements; first += PIECE_ELEMENTS) {
        ok = read_piece(a, first, &parts[0], err) && read_piece(b, first, &parts[1], err);
        *equal = ok && memcmp(parts[0].values, parts[1].values, parts[0].count * sizeof(float)) == 0;
    }
    free(parts);
    return ok;
}
