#include "quantize/stream.h"

#include "format/encode.h"
#include "format/rotation.h"
#include "quantize/gptq.h"
#include "quantize/import/keep.h"
#include "quantize/source_matrix.h"

#include <stdlib.h>

enum { PIECE_ELEMENTS = 1 << 17 }; /* of a plain tensor */

static bool put(const destination *to, uint64_t offset, const void *bytes, size_t size, qerror *err) {
    if (to->writer) return qwriter_put(to->writer, offset, bytes, size, err);
    memcpy(to->memory + offset, bytes, size);
    return true;
}

/* Each band becomes one chunk. */
typedef struct {
    const destination *to;
    const qtensor *tensor;
    adjustment change;
    const float *column_inverses; /* of the factors */
    row_encoder encoder;
    uint64_t offset; /* of this slice */
    float *group_peaks;
    error_sums *band_sums;
} matrix_job;

VECTORIZED static void rescale(float *restrict values, size_t count, const float *restrict factors, float row_factor) {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        values[i] *= factors ? factors[i] * row_factor : row_factor;
}

static bool is_rescaled(const matrix_job *job) {
    return job->change.column_factors || job->change.row_divisors;
}

static float row_divisor(const matrix_job *job, uint32_t row) {
    return job->change.row_divisors ? job->change.row_divisors[row] : 1;
}

static bool read_row(const matrix_job *job, band_reader *reader, uint32_t row, qerror *err) {
    const source_tensor *source = reader->matrix->source;
    size_t columns = job->encoder.layout->columns;
    if (!band_read_row(reader, row, err)) return false;
    if (is_rescaled(job)) {
        rescale(reader->values, columns, job->change.column_factors, 1 / row_divisor(job, row));
        reader->largest = largest_magnitude(reader->values, columns);
    }
    if (!(reader->largest <= method_limit(&job->encoder)))
        return fail(err, "%s: the tensor %s has a weight of size %g%s, too large for %s; give it the scheme %s",
                    source->file->path, source->name, reader->largest, is_rescaled(job) ? " after AWQ's scaling" : "",
                    job->tensor->scheme, is_rescaled(job) ? "bf16" : "none");
    if (job->encoder.layout->encoding.rotated) rotate_row(reader->values, columns);
    return true;
}

static bool measure_band(const void *context, band_reader *reader, qerror *err) {
    const matrix_job *job = context;
    const matrix_layout *layout = job->encoder.layout;
    size_t width = (size_t)layout->group_blocks * BLOCK_COLUMNS;
    for (uint32_t row = reader->first_row; row < reader->end_row; row++) {
        if (!read_row(job, reader, row, err)) return false;
        float *peaks = job->group_peaks + (size_t)row * layout->groups;
        for (size_t first = 0; first < layout->columns; first += width)
            *peaks++ = largest_magnitude(reader->values + first, MIN_OF(width, layout->columns - first));
    }
    return true;
}

static void add_errors(const matrix_job *job, uint32_t row, const row_buffers *data, error_sums *sums) {
    size_t columns = job->encoder.layout->columns;
    if (job->change.column_factors && job->encoder.layout->encoding.rotated) {
        unrotate_row(data->values, columns);
        unrotate_row(data->decoded, columns);
    }
    if (is_rescaled(job)) {
        rescale(data->values, columns, job->column_inverses, row_divisor(job, row));
        rescale(data->decoded, columns, job->column_inverses, row_divisor(job, row));
    }
    add_row_errors(data, columns, sums);
}

/* The scratch holds a row of decoded values, a panel's rows of codes, and then the band. */
static size_t encoding_scratch_bytes(const matrix_layout *layout) {
    return sizeof(float[BLOCK_COLUMNS]) * layout->blocks + PANEL_ROWS * row_code_bytes(layout) +
           band_panels(layout) * layout->panel_bytes;
}

static size_t band_bytes(const matrix_layout *layout, const band_reader *reader) {
    return DIV_UP(reader->end_row - reader->first_row, PANEL_ROWS) * layout->panel_bytes;
}

/* `offset` is that of the slice. */
static bool put_panels(const destination *to, uint64_t offset, const band_reader *reader, const uint8_t *band,
                       qerror *err) {
    const matrix_layout *layout = reader->matrix->layout;
    size_t rows = reader->end_row - reader->first_row;
    progress_advance(to->bar, rows * layout->columns * reader->matrix->source->type->bytes);
    return put(to, offset + panel_offset(layout, reader->first_row / PANEL_ROWS), band, band_bytes(layout, reader),
               err);
}

static bool put_band(const matrix_job *job, const band_reader *reader, const uint8_t *band, error_sums sums,
                     qerror *err) {
    job->band_sums[reader->band] = sums;
    return put_panels(job->to, job->offset, reader, band, err);
}

static bool encode_band(const void *context, band_reader *reader, qerror *err) {
    const matrix_job *job = context;
    const matrix_layout *layout = job->encoder.layout;
    size_t columns = (size_t)layout->blocks * BLOCK_COLUMNS;
    float *scratch = reader->scratch;
    uint8_t *codes = (uint8_t *)(scratch + columns),
            *band = memset(codes + PANEL_ROWS * row_code_bytes(layout), 0, band_bytes(layout, reader));
    bool is_rounded =
        job->encoder.method != METHOD_KEEP || (reader->matrix->normalizes_rows && layout->encoding.codes != CODES_F32);
    error_sums sums = {0};
    for (uint32_t row = reader->first_row; row < reader->end_row; row++) {
        if (!read_row(job, reader, row, err)) return false;
        uint32_t place = row % PANEL_ROWS;
        uint8_t *panel = band + (row - reader->first_row) / PANEL_ROWS * layout->panel_bytes;
        row_buffers data = {reader->values, reader->largest, codes + place * row_code_bytes(layout), scratch};
        encode_row(&job->encoder, row, &data, panel);
        if (is_rounded) add_errors(job, row, &data, &sums);
        if (place == PANEL_ROWS - 1 || row + 1 == reader->end_row)
            panel_store_codes(layout, panel, 0, place + 1, codes);
    }
    return put_band(job, reader, band, sums, err);
}

/* Here the scratch holds, for all the band's rows: their values, their decoded values, their codes, and the band. */
static size_t feedback_scratch_bytes(const matrix_layout *layout) {
    return band_panels(layout) * (PANEL_ROWS * row_code_bytes(layout) * (2 * sizeof(float) + 1) + layout->panel_bytes);
}

static bool encode_band_with_feedback(const void *context, band_reader *reader, qerror *err) {
    const matrix_job *job = context;
    const matrix_layout *layout = job->encoder.layout;
    size_t stride = row_code_bytes(layout), elements = stride * band_panels(layout) * PANEL_ROWS;
    uint32_t rows = reader->end_row - reader->first_row;
    float *values = reader->scratch, *decoded = values + elements;
    uint8_t *codes = (uint8_t *)(decoded + elements), *band = memset(codes + elements, 0, band_bytes(layout, reader));
    for (uint32_t row = 0; row < rows; row++) {
        if (!read_row(job, reader, reader->first_row + row, err)) return false;
        memcpy(values + row * stride, reader->values, layout->columns * sizeof *values);
    }
    gptq_round(&job->encoder, job->change.feedback, &(gptq_band){rows, stride, values, decoded, codes, band});
    error_sums sums = {0};
    for (uint32_t row = 0; row < rows; row++) {
        row_buffers data = {values + row * stride, largest_magnitude(values + row * stride, layout->columns),
                            .decoded = decoded + row * stride};
        add_errors(job, reader->first_row + row, &data, &sums);
    }
    for (uint32_t row = 0; row < rows; row += PANEL_ROWS)
        panel_store_codes(layout, band + row / PANEL_ROWS * layout->panel_bytes, 0, MIN_OF(PANEL_ROWS, rows - row),
                          codes + row * stride);
    return put_band(job, reader, band, sums, err);
}

static bool encode_matrix(const matrix_job *job, const source_matrix *matrix, uint8_t *prefix, qerror *err) {
    const matrix_layout *layout = matrix->layout;
    if (job->group_peaks && !for_each_band(matrix, 0, measure_band, job, err)) return false;
    matrix_write_prefix(&job->encoder, job->column_inverses, prefix);
    return put(job->to, job->offset, prefix, layout->prefix_bytes, err) &&
           (job->change.feedback
                ? for_each_band(matrix, feedback_scratch_bytes(layout), encode_band_with_feedback, job, err)
                : for_each_band(matrix, encoding_scratch_bytes(layout), encode_band, job, err));
}

static bool stream_matrix(const destination *to, const inventory *stock, size_t index, uint32_t slice,
                          const adjustment *change, error_sums *errors, qerror *err) {
    const qtensor *tensor = &stock->tensors[index];
    const matrix_layout *layout = &tensor->layout;
    arena memory = {0};
    uint8_t *prefix = arena_alloc(&memory, layout->prefix_bytes, 1);
    matrix_job job = {to, tensor, *change, .offset = slice_offset(tensor, slice)};
    job.band_sums = arena_alloc(&memory, band_count(layout), sizeof *job.band_sums);
    if (layout->encoding.scales == SCALES_NESTED)
        job.group_peaks = arena_alloc(&memory, (size_t)layout->rows * layout->groups, sizeof(float));
    job.encoder =
        (row_encoder){stock->items[index].scheme.method, layout, prefix, job.change.clipping, job.group_peaks, NULL};
    if (job.encoder.method == METHOD_CODEBOOK) job.encoder.book = codebook_of(layout);
    if (job.change.column_factors) {
        float *inverses = arena_alloc(&memory, layout->columns, sizeof *inverses);
        for (size_t i = 0; i < layout->columns; i++)
            inverses[i] = 1 / job.change.column_factors[i];
        job.column_inverses = inverses;
    }
    source_matrix matrix;
    bool ok = source_matrix_open(&matrix, stock, index, slice, err) && encode_matrix(&job, &matrix, prefix, err);
    for (uint32_t band = 0; band < band_count(layout); band++)
        error_sums_add(errors, job.band_sums[band]);
    source_matrix_close(&matrix);
    arena_free(&memory);
    return ok;
}

typedef struct {
    const destination *to;
    kept_slice kept;
} kept_job;

/* The scratch holds a panel's rows of codes, and then the band. */
static bool keep_band(const void *context, band_reader *reader, qerror *err) {
    const kept_job *job = context;
    const matrix_layout *layout = reader->matrix->layout;
    uint8_t *codes = reader->scratch,
            *band = memset(codes + PANEL_ROWS * row_code_bytes(layout), 0, band_bytes(layout, reader));
    for (uint32_t row = 0; row < reader->end_row - reader->first_row; row += PANEL_ROWS)
        keep_write_panel(&job->kept, reader->first_row + row, codes, band + row / PANEL_ROWS * layout->panel_bytes);
    return put_panels(job->to, slice_offset(job->kept.tensor, job->kept.slice), reader, band, err);
}

static bool stream_kept(const destination *to, const inventory *stock, size_t index, uint32_t slice, qerror *err) {
    const qtensor *tensor = &stock->tensors[index];
    const matrix_layout *layout = &tensor->layout;
    const coded_matrix *source = coded_matrix_acquire(stock->items[index].source->coded, err);
    if (!source) return false;
    const kept_job job = {to, {source, tensor, slice, must_alloc(layout->prefix_bytes, 1)}};
    keep_write_prefix(&job.kept);
    source_matrix matrix;
    bool ok = source_matrix_open(&matrix, stock, index, slice, err) &&
              put(to, slice_offset(tensor, slice), job.kept.prefix, layout->prefix_bytes, err) &&
              for_each_band(&matrix, encoding_scratch_bytes(layout), keep_band, &job, err);
    source_matrix_close(&matrix);
    free(job.kept.prefix);
    coded_matrix_release(source);
    return ok;
}

double sqnr_in_db(error_sums errors) {
    return errors.noise > 0 ? 10 * log10(errors.signal / errors.noise) : INFINITY;
}

typedef struct {
    uint8_t raw[PIECE_ELEMENTS * sizeof(uint64_t)];
    float values[PIECE_ELEMENTS];
    size_t count;
} piece;

static bool read_piece(const source_tensor *source, uint64_t first, piece *out, qerror *err) {
    size_t size = source->type->bytes;
    out->count = MIN_OF(PIECE_ELEMENTS, source->shape.elements - first);
    if (!source_read(source, first * size, out->raw, out->count * size, err)) return false;
    if (source->type->is_float) dtype_to_floats(source->type, out->raw, out->count, out->values);
    return true;
}

static bool stream_plain(const destination *to, const source_tensor *source, const qtensor *tensor,
                         const adjustment *change, qerror *err) {
    const float *divisors = change->row_divisors, implied = change->implies_one;
    /* Other float tensors may be masks, where an infinity is in order. */
    bool is_learned = text_ends_with(source->name, "weight") || text_ends_with(source->name, ".bias");
    piece *part = must_resize(NULL, 1, sizeof *part);
    bool ok = true;
    for (uint64_t first = 0; ok && first < source->shape.elements; first += PIECE_ELEMENTS) {
        ok = read_piece(source, first, part, err);
        size_t bytes = part->count * tensor->type->bytes, padded = ROUND_UP(bytes, LINE_BYTES);
        for (size_t i = 0; ok && divisors && i < part->count; i++)
            part->values[i] = (part->values[i] + implied) / divisors[first + i] - implied;
        if (divisors) memcpy(part->raw, part->values, bytes);
        memset(part->raw + bytes, 0, padded - bytes);
        ok = ok &&
             (!source->type->is_float || !is_learned ||
              check_is_finite(source, largest_magnitude(part->values, part->count), err)) &&
             put(to, tensor->offset + first * tensor->type->bytes, part->raw, padded, err);
        progress_advance(to->bar, part->count * source->type->bytes);
    }
    free(part);
    return ok;
}

bool stream_slice(const destination *to, const inventory *stock, size_t index, uint32_t slice, const adjustment *change,
                  error_sums *errors, qerror *err) {
    const qtensor *tensor = &stock->tensors[index];
    if (stock->items[index].keeps_codes) return stream_kept(to, stock, index, slice, err);
    return tensor->is_matrix ? stream_matrix(to, stock, index, slice, change, errors, err)
                             : stream_plain(to, stock->items[index].source, tensor, change, err);
}

bool stream_item(const destination *to, inventory *stock, size_t index, qerror *err) {
    qtensor *tensor = &stock->tensors[index];
    error_sums errors = {0};
    for (uint32_t slice = 0; slice < (tensor->is_matrix ? tensor->slices : 1); slice++)
        if (!stream_slice(to, stock, index, slice, &(adjustment){0}, &errors, err)) return false;
    tensor->sqnr_db = sqnr_in_db(errors);
    return true;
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
