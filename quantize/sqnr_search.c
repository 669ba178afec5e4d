#include "quantize/sqnr_search.h"

#include "format/encode.h"
#include "format/rotation.h"
#include "quantize/input_source.h"
#include "quantize/plan.h"
#include "quantize/source_matrix.h"
#include "quantize/stream.h"

#include <stdlib.h>

/* The ladder of schemes, by size: each width with each group, then bf16, then the source's own type. */
enum { GROUPS = 3, LARGEST_GROUP = 128, BF16_RUNG = (8 - MIN_CODEBOOK_BITS + 1) * GROUPS, EXACT_RUNG };

#define BF16_DB 55.6

static scheme scheme_at(int rung) {
    if (rung == EXACT_RUNG) return (scheme){0};
    if (rung == BF16_RUNG) return (scheme){METHOD_CAST, .encoding = encoding_of_floats(CODES_BF16)};
    return scheme_codebook(MIN_CODEBOOK_BITS + (uint32_t)rung / GROUPS, LARGEST_GROUP >> rung % GROUPS);
}

scheme sqnr_first_scheme(void) {
    scheme first = scheme_at(0);
    first.is_open = true;
    return first;
}

static double usual_db(int rung) {
    encoding stored = scheme_at(rung).encoding;
    return rung == BF16_RUNG ? BF16_DB : -10 * log10(codebook_distortion(stored.bits, stored.group));
}

/* The first rung from `first` on that usually holds it, or `last`. */
static int usual_rung(double least_db, int first, int last) {
    while (first < last && usual_db(first) < least_db)
        first++;
    return first;
}

static int exact_rung(const qtensor *tensor) {
    return tensor->type->bytes > 2 ? EXACT_RUNG : BF16_RUNG; /* bf16 would save nothing */
}

static bool put_on_rung(inventory *stock, size_t index, int rung, bool rotated, qerror *err) {
    stock->items[index].scheme.encoding.rotated = rotated;
    return plan_resize(stock, index, scheme_at(rung == exact_rung(&stock->tensors[index]) ? EXACT_RUNG : rung), err);
}

bool sqnr_guess_schemes(inventory *stock, double least_db, qerror *err) {
    for (size_t i = 0; i < stock->count; i++) {
        scheme open = stock->items[i].scheme;
        int rung = usual_rung(least_db, 0, exact_rung(&stock->tensors[i]));
        if (open.is_open && !put_on_rung(stock, i, rung, open.encoding.rotated, err)) return false;
    }
    return plan_settle_rotation(stock, err);
}

typedef struct {
    error_sums weights, output;
} trial_sums;

typedef struct {
    const host_math *math;
    row_encoder encoder;
    const covariance *input; /* or NULL */
    bool needs_signal;
    trial_sums *band_sums;
} slice_trial;

/* The sum over the rows r of r C rᵀ. */
static double output_squares(const slice_trial *trial, const float *rows, size_t count, float *products) {
    const covariance *input = trial->input;
    memset(products, 0, count * input->stride * sizeof *products);
    add_product(trial->math, (product){count,
                                       input->channels,
                                       input->channels,
                                       {rows, input->stride, false},
                                       {input->values, input->stride, false},
                                       products,
                                       .out_stride = input->stride});
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count * input->stride; i++)
        sum += (double)rows[i] * products[i];
    return sum;
}

static size_t band_floats(const matrix_layout *layout) {
    return padded_stride(layout->columns) * band_panels(layout) * PANEL_ROWS;
}

/* The scratch holds the band's weights, its errors and their products, and then room for a row's codes and scales. */
static size_t trial_scratch_bytes(const matrix_layout *layout) {
    return 3 * band_floats(layout) * sizeof(float) + row_code_bytes(layout) + layout->scale_bytes;
}

static bool try_band(const void *context, band_reader *reader, qerror *err) {
    const slice_trial *trial = context;
    const matrix_layout *layout = trial->encoder.layout;
    size_t columns = layout->columns, stride = padded_stride(columns), count = reader->end_row - reader->first_row;
    float *weights = reader->scratch, *errors = weights + band_floats(layout), *products = errors + band_floats(layout);
    uint8_t *codes = (uint8_t *)(products + band_floats(layout));
    trial_sums *sums = &trial->band_sums[reader->band];
    for (uint32_t r = 0; r < count; r++) {
        if (!band_read_row(reader, reader->first_row + r, err)) return false;
        row_buffers data = {reader->values, reader->largest, codes, errors + r * stride};
        memcpy(weights + r * stride, data.values, columns * sizeof *weights);
        if (layout->encoding.rotated) rotate_row(data.values, columns);
        encode_row(&trial->encoder, r, &data, codes + row_code_bytes(layout));
        add_row_errors(&data, columns, &sums->weights);
        for (size_t i = 0; i < columns; i++)
            data.decoded[i] -= data.values[i];
        if (layout->encoding.rotated) unrotate_row(data.decoded, columns);
    }
    if (trial->input) sums->output.noise = output_squares(trial, errors, count, products);
    if (trial->input && trial->needs_signal) sums->output.signal = output_squares(trial, weights, count, products);
    return true;
}

typedef struct {
    packer *job;
    inventory *stock;
    const host_math *math;
    input_source inputs;
    bool has_inputs;
    double *output_db; /* of each item; NaN if it was not judged by that */
    progress *bar;
} sqnr_job;

/* Adds to `sums`, which keep the output's signal once they have it. */
static bool try_slice(const sqnr_job *self, size_t index, uint32_t slice, const covariance *input, bool needs_signal,
                      trial_sums *sums, qerror *err) {
    const matrix_layout *layout = &self->stock->tensors[index].layout;
    method how = self->stock->items[index].scheme.method;
    slice_trial trial = {self->math,
                         {how, layout, .book = how == METHOD_CODEBOOK ? codebook_of(layout) : NULL},
                         input,
                         needs_signal,
                         must_alloc(band_count(layout), sizeof(trial_sums))};
    source_matrix matrix;
    bool ok = source_matrix_open(&matrix, self->stock, index, slice, err) &&
              for_each_band(&matrix, trial_scratch_bytes(layout), try_band, &trial, err);
    for (uint32_t band = 0; band < band_count(layout); band++) {
        error_sums_add(&sums->weights, trial.band_sums[band].weights);
        error_sums_add(&sums->output, trial.band_sums[band].output);
    }
    source_matrix_close(&matrix);
    free(trial.band_sums);
    return ok;
}

static double db_of(error_sums sums) {
    return isnan(sums.noise) ? -INFINITY : sqnr_in_db(sums);
}

/* `inputs` has a covariance, or NULL, for each slice. A head that is the embedding too must hold in both roles. */
static bool choose_scheme(sqnr_job *self, size_t index, const covariance *const *inputs, qerror *err) {
    const qtensor *tensor = &self->stock->tensors[index];
    bool rotated = self->stock->items[index].scheme.encoding.rotated;
    double least_db = self->job->goal.value, surprise = 0, signal = 0;
    int lowest = 0, holding = exact_rung(tensor);
    self->output_db[index] = NAN;
    while (lowest < holding) {
        int rung = usual_rung(least_db - surprise, lowest, holding - 1);
        trial_sums sums = {.output.signal = signal};
        if (!put_on_rung(self->stock, index, rung, rotated, err)) return false;
        for (uint32_t slice = 0; slice < tensor->slices; slice++)
            if (!try_slice(self, index, slice, inputs[slice], signal == 0, &sums, err)) return false;
        signal = sums.output.signal;
        double db = db_of(signal > 0 ? sums.output : sums.weights);
        if (tensor == self->stock->network.token_embedding) db = fmin(db, db_of(sums.weights));
        surprise = db - usual_db(rung);
        if (db < least_db) {
            lowest = rung + 1;
            continue;
        }
        holding = rung;
        if (signal > 0) self->output_db[index] = db_of(sums.output);
    }
    return put_on_rung(self->stock, index, holding, rotated, err);
}

/* `stats` are those of the layer's inputs. */
static bool choose_in_layer(sqnr_job *self, size_t index, uint32_t layer, const input_stats *stats, qerror *err) {
    const qtensor *tensor = &self->stock->tensors[index];
    const covariance **inputs = must_alloc(tensor->slices, sizeof(covariance *));
    for (uint32_t i = 0; i < layer_input_count(self->stock, layer); i++) {
        shared_input input = layer_input(self->stock, layer, i);
        for (uint32_t r = 0; stats[i].whole.values && r < input.reader_count; r++)
            if (input_reader(&input, r).weight == tensor) inputs[input_reader(&input, r).slice] = &stats[i].whole;
    }
    bool ok = choose_scheme(self, index, inputs, err);
    free((void *)inputs);
    return ok;
}

/* A matrix that stays in floats takes the rotation from those that share its input, which are then judged again. */
static bool choose_items(sqnr_job *self, size_t first, size_t end, uint32_t layer, const input_stats *stats,
                         qerror *err) {
    const inventory_item *items = self->stock->items;
    bool *was_rotated = must_alloc(end - first, sizeof *was_rotated), ok = true;
    for (size_t i = first; ok && i < end; i++) {
        ok = !items[i].scheme.is_open || choose_in_layer(self, i, layer, stats, err);
        was_rotated[i - first] = items[i].scheme.encoding.rotated;
        progress_advance(self->bar, items[i].source->bytes);
    }
    ok = ok && plan_settle_rotation(self->stock, err);
    for (size_t i = first; ok && i < end; i++)
        if (items[i].scheme.is_open && was_rotated[i - first] != items[i].scheme.encoding.rotated)
            ok = choose_in_layer(self, i, layer, stats, err);
    free(was_rotated);
    return ok;
}

static bool choose_layer(sqnr_job *self, uint32_t layer, qerror *err) {
    const inventory *stock = self->stock;
    const size_t *starts = stock->layer_starts;
    uint32_t count = layer_input_count(stock, layer);
    input_stats *stats = must_alloc(count, sizeof *stats);
    bool ok = !self->has_inputs || input_source_layer(&self->inputs, layer, stats, NULL, err);
    if (layer < stock->network.shape.layers)
        ok = ok && choose_items(self, starts[layer], starts[layer + 1], layer, stats, err);
    else
        ok = ok && choose_items(self, 0, starts[0], layer, stats, err) &&
             choose_items(self, starts[layer], stock->network_count, layer, stats, err);
    input_stats_free_all(stats, count);
    return ok;
}

static bool choose_lone_item(sqnr_job *self, size_t index, qerror *err) {
    uint32_t slices = self->stock->tensors[index].slices;
    input_stats *stats = must_alloc(slices, sizeof *stats);
    const covariance **inputs = must_alloc(slices, sizeof(covariance *));
    bool ok = true;
    for (uint32_t slice = 0; ok && self->has_inputs && slice < slices; slice++) {
        ok = input_source_lone(&self->inputs, index, slice, &stats[slice], err);
        if (stats[slice].whole.values) inputs[slice] = &stats[slice].whole;
    }
    ok = ok && choose_scheme(self, index, inputs, err);
    input_stats_free_all(stats, slices);
    free((void *)inputs);
    return ok;
}

static void describe_findings(const sqnr_job *self) {
    cJSON *found =
        cJSON_AddObjectToObject(pack_calibration(self->job, input_source_tokens(&self->inputs)), "output_sqnr_db");
    for (size_t i = 0; i < self->stock->count; i++)
        if (self->stock->items[i].scheme.is_open && isfinite(self->output_db[i]))
            cJSON_AddNumberToObject(found, self->stock->tensors[i].name, round(self->output_db[i] * 100) / 100);
}

bool sqnr_choose_schemes(packer *job, const pack_options *options, qerror *err) {
    inventory *stock = &job->stock;
    progress bar = progress_start("trying schemes", inventory_source_bytes(stock, 0, stock->count));
    sqnr_job self = {job,
                     stock,
                     host_math_choose(err),
                     .has_inputs = options->calibration_text || options->activations,
                     must_alloc(stock->count, sizeof(double)),
                     options->show_progress ? &bar : NULL};
    bool ok =
        self.math && (!self.has_inputs || input_source_open(&self.inputs, job, options, self.math, FOR_JUDGING, err));
    for (uint32_t layer = 0; ok && layer < layers_and_head(stock); layer++)
        ok = choose_layer(&self, layer, err);
    for (size_t i = stock->network_count; ok && i < stock->count; i++) {
        ok = !stock->items[i].scheme.is_open || choose_lone_item(&self, i, err);
        progress_advance(self.bar, stock->items[i].source->bytes);
    }
    progress_end(&bar);
    if (ok && self.has_inputs) describe_findings(&self);
    for (size_t i = 0; i < stock->count; i++)
        stock->items[i].scheme.is_open = false;
    input_source_close(&self.inputs);
    free(self.output_db);
    return ok;
}
