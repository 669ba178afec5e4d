#include "quantize/clip.h"

#include "quantize/hqq.h"

#include <stdlib.h>

enum { TRIANGLE_ROWS = 12 }; /* that go to the kernel at a time: a multiple of each instruction set's tile */

/* The first round cuts 0 to 1.5 steps from each end, and the second looks more finely around the winner. Further rounds
 * lower the error on the calibration text, but no longer the KL divergence on other text. */
enum { ROUNDS = 2 };
#define FIRST_SPACING_IN_STEPS 0.5F
#define REFINEMENT 0.4F

clip_metric clip_metric_make(const host_math *math, const input_stats *input, const float *column_factors,
                             uint32_t group) {
    size_t channels = input->channels;
    clip_metric metric = {math, group, must_alloc(ROUND_UP(channels, group) * group, sizeof(float))};
#pragma omp parallel for
    for (size_t first = 0; first < channels; first += group) {
        size_t count = MIN_OF(group, channels - first);
        double inverses[MAX_GROUP], largest = 0; /* only ratios matter, and they keep every sum far from overflow */
        for (size_t i = 0; i < count; i++) {
            inverses[i] = column_factors ? 1.0 / column_factors[first + i] : 1;
            largest = fmax(largest, *covariance_at(input, first + i, first + i) * inverses[i] * inverses[i]);
        }
        for (size_t row = 0; row < count; row++)
            for (size_t column = 0; column <= row; column++)
                metric.triangles[(first + row) * group + column] =
                    (float)(*covariance_at(input, first + row, first + column) * inverses[row] * inverses[column] *
                            (column < row ? 2 : 1) / largest);
    }
    return metric;
}

void clip_metric_free(clip_metric *metric) {
    free(metric->triangles);
}

typedef struct {
    const clip_metric *metric;
    const float *triangle;
    weight_group weights;
    grid_form form;
    grid whole;
} group_search;

/* Errors are counted in steps of the whole grid, so that their squares neither overflow nor vanish. */
ALWAYS_INLINE void judge(const group_search *search, const trial_grids *trials, float losses[TRIALS]) {
    alignas(LINE_BYTES) float errors[MAX_GROUP][TRIALS], products[MAX_GROUP][TRIALS], inverses[TRIALS];
    size_t count = search->weights.count, stride = search->metric->group;
    float per_step = 1 / search->whole.scale, middle = search->whole.middle;
    for (size_t i = 0; i < TRIALS; i++)
        inverses[i] = inverse_of(trials->scales[i]);
    for (size_t k = 0; k < count; k++) {
#pragma omp simd
        for (size_t i = 0; i < TRIALS; i++) {
            float centred = search->weights.values[k] - trials->offsets[i];
            errors[k][i] = (nearest_level(centred * inverses[i], middle) * trials->scales[i] - centred) * per_step;
            products[k][i] = 0;
        }
    }
    for (size_t first = 0; first < count; first += TRIANGLE_ROWS) {
        size_t end = MIN_OF(first + TRIANGLE_ROWS, count);
        search->metric->math->add_panel_products(errors[0], end, search->triangle + first * stride, stride, end - first,
                                                 products[first]);
    }
    float sums[TRIALS] = {0};
    for (size_t k = 0; k < count; k++) {
#pragma omp simd
        for (size_t i = 0; i < TRIALS; i++)
            sums[i] += errors[k][i] * products[k][i];
    }
    memcpy(losses, sums, sizeof sums);
}

typedef struct {
    grid fit;
    float loss;
} verdict;

/* Returns the trial that beat `best`, or -1. */
ALWAYS_INLINE int keep_best(const group_search *search, const trial_grids *trials, verdict *best) {
    float losses[TRIALS];
    int winner = -1;
    judge(search, trials, losses);
    for (int i = 0; i < TRIALS; i++) {
        if (!(losses[i] < best->loss)) continue;
        *best = (verdict){{trials->scales[i], trials->offsets[i], search->whole.middle}, losses[i]};
        winner = i;
    }
    return winner;
}

VECTORIZED static grid search_group(const group_search *search, bool tries_hqq) {
    float steps = 2 * search->whole.middle - 1;
    verdict best = {search->whole, INFINITY};
    cut_square square = {0, 0, MIN_OF(FIRST_SPACING_IN_STEPS / steps, MAX_CUT / TRIALS_A_SIDE)}, centre = square;
    trial_grids trials;
    for (int round = 0; round < ROUNDS; round++) {
        trials = cut_grids(search->weights, search->form, square);
        int winner = keep_best(search, &trials, &best);
        if (winner >= 0) centre = cut_of(square, winner);
        square.spacing *= REFINEMENT;
        square.low = centre.low - 1.5F * square.spacing;
        square.high = centre.high - 1.5F * square.spacing;
    }
    if (!tries_hqq) return best.fit;
    for (int i = 0; i < TRIALS; i++)
        trials.offsets[i] =
            hqq_grid(search->weights, (grid){trials.scales[i], trials.offsets[i], search->whole.middle}).offset;
    keep_best(search, &trials, &best);
    return best.fit;
}

grid clip_search(const clip_metric *metric, size_t group_index, weight_group weights, grid_form form, bool tries_hqq) {
    grid whole = min_max_grid(weights, form);
    if (inverse_of(whole.scale) == 0) return whole;
    const float *triangle = metric->triangles + group_index * metric->group * metric->group;
    return search_group(&(group_search){metric, triangle, weights, form, whole}, tries_hqq);
}
