/* A candidate is judged by the output error that it can be expected to cause: a group with a step of s adds noise of
 * variance s² / 12 to each weight, and so s² / 12 times the summed variances of its scaled inputs to the output. Unlike
 * a trial rounding, that holds no luck, which the clip search would reshuffle anyway. */
#include "quantize/awq_scales.h"

#include "quantize/source_matrix.h"

enum { CANDIDATES = 16 };

/* Around a typical scale of 1. The lower bound also bounds how much larger a cached value can become. */
#define MIN_SCALE 0x1p-4
#define MAX_SCALE 0x1p10
/* Powers of two lie from 1 to this, with 4 as the typical one: smaller ones would cost f16's smallest weights bits. */
#define MAX_POWER_OF_TWO 8

typedef float by_candidate[CANDIDATES];

/* Channels that one row of the producer makes must share a scale, so they get their mean magnitude. */
static double *log_saliences(const shared_input *input, const input_stats *stats, arena *memory) {
    size_t rows = input->channels / input->copies;
    double *logs = arena_alloc(memory, rows, sizeof *logs), mean = 0;
    for (size_t channel = 0; channel < input->channels; channel++)
        logs[awq_row_of_channel(input, channel)] += stats->magnitudes[channel];
    for (size_t row = 0; row < rows; row++) {
        logs[row] = log2(logs[row]);
        mean += logs[row] / (double)rows;
    }
    for (size_t row = 0; row < rows; row++)
        logs[row] -= mean;
    return logs;
}

static float scale_of(const shared_input *input, double log_scale) {
    if (input->powers_of_two) return (float)exp2(fmin(fmax(round(log_scale) + 2, 0), MAX_POWER_OF_TWO));
    return (float)fmin(fmax(exp2(log_scale), MIN_SCALE), MAX_SCALE);
}

/* The salience to the powers 0, 1/16, ... 15/16. */
static by_candidate *list_candidates(const shared_input *input, const input_stats *stats, arena *memory) {
    const double *logs = log_saliences(input, stats, memory);
    by_candidate *scales = arena_alloc(memory, input->channels, sizeof *scales);
    for (size_t channel = 0; channel < input->channels; channel++)
        for (int i = 0; i < CANDIDATES; i++)
            scales[channel][i] = scale_of(input, logs[awq_row_of_channel(input, channel)] * i / CANDIDATES);
    return scales;
}

typedef struct {
    by_candidate *scales;
    size_t columns, group;
    double (*input_powers)[CANDIDATES]; /* of each group, once divided by the scales */
    double (*band_losses)[CANDIDATES];
} matrix_trial;

VECTORIZED static void add_row_losses(const matrix_trial *trial, const float *weights, double losses[CANDIDATES]) {
    for (size_t first = 0, group = 0; first < trial->columns; first += trial->group, group++) {
        by_candidate low, high;
        for (size_t i = 0; i < CANDIDATES; i++)
            low[i] = high[i] = weights[first] * trial->scales[first][i];
        for (size_t k = first; k < MIN_OF(first + trial->group, trial->columns); k++) {
#pragma omp simd
            for (size_t i = 0; i < CANDIDATES; i++) {
                float scaled = weights[k] * trial->scales[k][i];
                low[i] = MIN_OF(low[i], scaled);
                high[i] = MAX_OF(high[i], scaled);
            }
        }
        for (size_t i = 0; i < CANDIDATES; i++) {
            double range = (double)high[i] - low[i];
            losses[i] += range * range * trial->input_powers[group][i];
        }
    }
}

static bool judge_band(const void *context, band_reader *reader, qerror *err) {
    const matrix_trial *trial = context;
    double losses[CANDIDATES] = {0};
    for (uint32_t row = reader->first_row; row < reader->end_row; row++) {
        if (!band_read_row(reader, row, err)) return false;
        add_row_losses(trial, reader->values, losses);
    }
    memcpy(trial->band_losses[reader->band], losses, sizeof losses);
    return true;
}

/* A reader with another scheme has a say too, as if its grid were uniform. */
static bool add_losses(const source_matrix *matrix, const input_stats *stats, by_candidate *scales,
                       double losses[CANDIDATES], arena *memory, qerror *err) {
    const matrix_layout *layout = matrix->layout;
    matrix_trial trial = {scales, layout->columns, (size_t)layout->group_blocks * BLOCK_COLUMNS,
                          arena_alloc(memory, layout->groups, sizeof *trial.input_powers),
                          arena_alloc(memory, band_count(layout), sizeof *trial.band_losses)};
    for (size_t k = 0; k < layout->columns; k++)
        for (size_t i = 0; i < CANDIDATES; i++)
            trial.input_powers[k / trial.group][i] +=
                *covariance_at(stats, k, k) / ((double)scales[k][i] * scales[k][i]);
    if (!for_each_band(matrix, 0, judge_band, &trial, err)) return false;
    double steps = (1U << layout->encoding.bits) - 1;
    for (uint32_t band = 0; band < band_count(layout); band++)
        for (size_t i = 0; i < CANDIDATES; i++)
            losses[i] += trial.band_losses[band][i] / (steps * steps);
    return true;
}

bool awq_search_scales(const inventory *stock, const shared_input *input, const input_stats *stats, float *scales,
                       qerror *err) {
    arena memory = {0};
    by_candidate *candidates = list_candidates(input, stats, &memory);
    double losses[CANDIDATES] = {0};
    bool ok = true;
    for (uint32_t i = 0; ok && i < input->reader_count; i++) {
        decoder_module reader = input_reader(input, i);
        if (encoding_is_float(reader.weight->layout.encoding)) continue;
        source_matrix matrix;
        ok = source_matrix_open(&matrix, stock, inventory_index(stock, reader.weight), reader.slice, err) &&
             add_losses(&matrix, stats, candidates, losses, &memory, err);
        source_matrix_close(&matrix);
    }
    size_t best = 0;
    for (size_t i = 1; i < CANDIDATES; i++)
        if (losses[i] < losses[best]) best = i;
    for (size_t channel = 0; channel < input->channels; channel++)
        scales[channel] = candidates[channel][best];
    arena_free(&memory);
    return ok;
}
