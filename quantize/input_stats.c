#include "quantize/input_stats.h"

#include <stdlib.h>

enum {
    TOKENS_AT_ONCE = 256,
    TOKEN_STRIDE = TOKENS_AT_ONCE + PANEL_ROWS, /* rows a power of two apart would compete for places in the cache */
};

input_stats input_stats_make(uint32_t channels) {
    return (input_stats){channels, must_alloc(channels, sizeof(float)),
                         .covariances = must_alloc(covariance_bytes(channels), 1)};
}

void input_stats_free(input_stats *stats) {
    free(stats->magnitudes);
    free(stats->covariances);
    covariance_free(&stats->whole);
    *stats = (input_stats){0};
}

void input_stats_free_all(input_stats *stats, size_t count) {
    for (size_t i = 0; i < count; i++)
        input_stats_free(&stats[i]);
    free(stats);
}

/* Until they are finished, a block's sums lie as the kernel leaves them: [panel, row, channel of the panel], for the
 * rows from the panel's first channel on. */
static size_t sum_index(size_t row, size_t channel) {
    return (channel / PANEL_ROWS * COVARIANCE_SIDE + row % COVARIANCE_SIDE) * PANEL_ROWS + channel % PANEL_ROWS;
}

/* Copies 16 channels of every token, with zeros for those past the last. */
static void gather_panel(const float *rows, size_t count, size_t channels, size_t first, float *panel) {
    for (size_t t = 0; t < count; t++, panel += PANEL_ROWS) {
        if (first + PANEL_ROWS <= channels)
            memcpy(panel, rows + t * channels + first, sizeof(float[PANEL_ROWS]));
        else
            memcpy(memset(panel, 0, sizeof(float[PANEL_ROWS])), rows + t * channels + first,
                   (channels - first) * sizeof(float));
    }
}

static void transpose_panel(input_stats *stats, const float *panel, size_t count, size_t first, float *by_channel) {
    for (size_t i = 0; i < MIN_OF(PANEL_ROWS, stats->channels - first); i++) {
        float *channel = by_channel + (first + i) * TOKEN_STRIDE, sum = 0;
        for (size_t t = 0; t < count; t++)
            channel[t] = panel[t * PANEL_ROWS + i];
#pragma omp simd reduction(+ : sum)
        for (size_t t = 0; t < count; t++)
            sum += fabsf(channel[t]);
        stats->magnitudes[first + i] += sum;
    }
}

/* Called by every thread of a team. */
static void add_tokens(input_stats *stats, const host_math *math, const float *rows, size_t count, float *by_channel) {
    size_t channels = stats->channels;
    alignas(LINE_BYTES) float panel[TOKENS_AT_ONCE * PANEL_ROWS];
#pragma omp for
    for (size_t first = 0; first < channels; first += PANEL_ROWS) {
        gather_panel(rows, count, channels, first, panel);
        transpose_panel(stats, panel, count, first, by_channel);
    }
#pragma omp for schedule(dynamic)
    for (size_t first = 0; first < channels; first += PANEL_ROWS) {
        size_t end = MIN_OF(ROUND_UP(first + 1, COVARIANCE_SIDE), channels);
        gather_panel(rows, count, channels, first, panel);
        math->add_panel_products(panel, count, by_channel + first * TOKEN_STRIDE, TOKEN_STRIDE, end - first,
                                 stats->covariances + sum_index(first, first));
    }
}

void input_stats_add(input_stats *stats, const host_math *math, const decoder_shape *shape, norm_vectors norm,
                     const float *rows, uint32_t count) {
    size_t channels = stats->channels;
    float *by_channel = must_resize(NULL, channels * TOKEN_STRIDE, sizeof(float));
    float *normalized = norm.gain ? must_resize(NULL, channels * count, sizeof(float)) : NULL;
#pragma omp parallel
    {
        if (normalized) {
#pragma omp for
            for (size_t t = 0; t < count; t++)
                math->normalize(shape, norm, rows + t * channels, stats->channels, normalized + t * channels);
        }
        for (size_t t = 0; t < count; t += TOKENS_AT_ONCE)
            add_tokens(stats, math, (normalized ? normalized : rows) + t * channels, MIN_OF(TOKENS_AT_ONCE, count - t),
                       by_channel);
    }
    if (stats->whole.values) covariance_add(&stats->whole, math, normalized ? normalized : rows, count);
    free(normalized);
    free(by_channel);
}

void input_stats_finish(input_stats *stats, const host_math *math, size_t tokens) {
    if (stats->whole.values) covariance_finish(&stats->whole, math);
    float *sums = must_resize(NULL, COVARIANCE_FLOATS, sizeof *sums);
    for (size_t block = 0; block < covariance_blocks(stats->channels); block++) {
        float *means = stats->covariances + block * COVARIANCE_FLOATS;
        memcpy(sums, means, COVARIANCE_FLOATS * sizeof *sums);
        for (size_t row = 0; row < COVARIANCE_SIDE; row++)
            for (size_t column = 0; column <= row; column++)
                means[row * COVARIANCE_SIDE + column] = means[column * COVARIANCE_SIDE + row] =
                    sums[sum_index(row, column)] / (float)tokens;
    }
    for (size_t i = 0; i < stats->channels; i++)
        stats->magnitudes[i] /= (float)tokens;
    free(sums);
}

bool input_stats_are_valid(const input_stats *stats) {
    for (size_t i = 0; i < stats->channels; i++)
        if (stats->magnitudes[i] < 0 || *covariance_at(stats, i, i) < 0) return false;
    return isfinite(largest_magnitude(stats->magnitudes, stats->channels)) &&
           isfinite(largest_magnitude(stats->covariances, covariance_bytes(stats->channels) / sizeof(float)));
}

static bool is_dead(const input_stats *stats, size_t channel) {
    return stats->magnitudes[channel] < FLT_MIN || *covariance_at(stats, channel, channel) < FLT_MIN;
}

/* Typical is the geometric mean, which outliers hardly move. */
uint32_t input_stats_revive(input_stats *stats) {
    double log_magnitudes = 0, log_variances = 0;
    uint32_t live = 0;
    for (size_t i = 0; i < stats->channels; i++) {
        if (is_dead(stats, i)) continue;
        log_magnitudes += logf(stats->magnitudes[i]);
        log_variances += logf(*covariance_at(stats, i, i));
        live++;
    }
    for (size_t i = 0; i < stats->channels; i++) {
        if (!is_dead(stats, i)) continue;
        stats->magnitudes[i] = (float)exp(log_magnitudes / MAX_OF(live, 1));
        *covariance_at(stats, i, i) = (float)exp(log_variances / MAX_OF(live, 1));
    }
    return stats->channels - live;
}
