#include "quantize/gptq.h"

#include "format/encode.h"

#include <stdlib.h>

enum { STRETCH = 12 }; /* places that take the errors of all earlier ones in one product: the kernel's tile */

#define CUT_STEPS 0.45F /* between two trials of an affine grid's end */

/* One group's places, as all rows have them. */
typedef struct {
    const row_encoder *encoder;
    const feedback *input;
    size_t first, count, stride;
    float *shares; /* [count, stride]: F among these places, transposed */
} group_places;

typedef float trial_lanes[TRIALS];

/* The feedback within the group spreads its weights, so some of the grids reach further than those. */
ALWAYS_INLINE trial_grids choose_trials(const row_encoder *encoder, const float *targets, size_t count) {
    trial_grids trials;
    if (encoder->book) {
        codebook_shortlist(encoder->book, targets, count, &trials);
        return trials;
    }
    grid_form form = grid_form_of(encoder->layout->encoding);
    float spacing = MIN_OF(CUT_STEPS / (2 * form.middle - 1), MAX_CUT / TRIALS_A_SIDE);
    return cut_grids(measure_group(targets, count), form, (cut_square){-spacing, -spacing, spacing});
}

ALWAYS_INLINE void find_levels(const row_encoder *encoder, trial_lanes steps) {
    if (encoder->layout->encoding.codes == CODES_UNIFORM) {
        float middle = grid_form_of(encoder->layout->encoding).middle;
#pragma omp simd
        for (size_t t = 0; t < TRIALS; t++)
            steps[t] = nearest_level(steps[t], middle);
        return;
    }
    int32_t places[TRIALS];
#pragma omp simd
    for (size_t t = 0; t < TRIALS; t++)
        places[t] = codebook_place(encoder->book, steps[t]);
#pragma omp simd
    for (size_t t = 0; t < TRIALS; t++)
        steps[t] = encoder->book->levels[places[t]];
}

/* `targets` are the weights plus what earlier groups ask of them. Returns the best grid, and writes its levels. */
VECTORIZED static grid round_group(const group_places *group, const float *weights, const float *targets,
                                   float *levels) {
    alignas(LINE_BYTES) trial_lanes errors[MAX_GROUP], tried[MAX_GROUP], inverses, losses = {0};
    const trial_grids trials = choose_trials(group->encoder, targets, group->count);
    const float *pivots = group->input->pivots + group->first;
    for (size_t t = 0; t < TRIALS; t++)
        inverses[t] = inverse_of(trials.scales[t]);
    const float unit = inverses[0]; /* so that squares neither overflow nor vanish */
    for (size_t end = group->count, first; end; end = first) {
        alignas(LINE_BYTES) trial_lanes aims[STRETCH];
        first = end - MIN_OF(end, STRETCH);
        for (size_t j = first; j < end; j++)
            for (size_t t = 0; t < TRIALS; t++)
                aims[j - first][t] = targets[j];
        group->input->math->add_panel_products((float *)(errors + end), group->count - end,
                                               group->shares + first * group->stride + end, group->stride, end - first,
                                               aims[0]);
        for (size_t j = end; j-- > first;) {
#pragma omp simd
            for (size_t t = 0; t < TRIALS; t++)
                tried[j][t] = (aims[j - first][t] - trials.offsets[t]) * inverses[t];
            find_levels(group->encoder, tried[j]);
#pragma omp simd
            for (size_t t = 0; t < TRIALS; t++) {
                float decoded = tried[j][t] * trials.scales[t] + trials.offsets[t];
                float missed = (aims[j - first][t] - decoded) * unit;
                losses[t] += pivots[j] * missed * missed;
                errors[j][t] = weights[j] - decoded;
            }
            for (size_t next = j; next-- > first;) {
#pragma omp simd
                for (size_t t = 0; t < TRIALS; t++)
                    aims[next - first][t] += group->shares[next * group->stride + j] * errors[j][t];
            }
        }
    }
    size_t best = 0;
    for (size_t t = 1; t < TRIALS; t++)
        if (losses[t] < losses[best]) best = t;
    for (size_t j = 0; j < group->count; j++)
        levels[j] = tried[j][best];
    return (grid){trials.scales[best], .offset = trials.offsets[best]};
}

static uint8_t code_of(const row_encoder *encoder, float level) {
    return encoder->book ? encoder->book->codes[codebook_place(encoder->book, level)]
                         : (uint8_t)((int)level + (1 << (encoder->layout->encoding.bits - 1)));
}

/* `targets` comes with what earlier groups ask of the weights. `errors` gets those of the group's places. */
static void round_in_row(const group_places *group, const gptq_band *band, size_t row, float *targets, float *errors) {
    const matrix_layout *layout = group->encoder->layout;
    const uint32_t *columns = group->input->order + group->first;
    float weights[MAX_GROUP], levels[MAX_GROUP];
    for (size_t j = 0; j < group->count; j++) {
        weights[j] = band->values[row * band->stride + columns[j]];
        targets[j] += weights[j];
    }
    grid fit = round_group(group, weights, targets, levels);
    for (size_t j = 0; j < group->count; j++) {
        size_t at = row * band->stride + columns[j];
        band->decoded[at] = levels[j] * fit.scale + fit.offset;
        band->codes[at] = code_of(group->encoder, levels[j]);
        errors[j] = weights[j] - band->decoded[at];
    }
    panel_store_scale(layout, band->panels + row / PANEL_ROWS * layout->panel_bytes, (uint32_t)row,
                      columns[0] / layout->encoding.group, entry_of_grid(fit, layout->encoding));
}

void gptq_round(const row_encoder *encoder, const feedback *input, const gptq_band *band) {
    size_t size = encoder->layout->encoding.group, columns = input->columns;
    group_places group = {encoder, input, .stride = padded_stride(size)};
    group.shares = must_resize(NULL, size * group.stride, sizeof(float));
    float *errors = must_resize(NULL, band->rows * input->stride, sizeof *errors);
    float *targets = must_resize(NULL, band->rows * size, sizeof *targets);
    for (size_t end = columns; end; end = group.first) {
        group.count = MIN_OF(size, columns - input->order[end - 1] / size * size);
        group.first = end - group.count;
        const float *shares = input->shares + group.first;
        transpose(shares + group.first * input->stride, input->stride, group.count, group.count, group.shares,
                  group.stride);
        memset(targets, 0, band->rows * size * sizeof *targets);
        add_product(input->math, (product){band->rows,
                                           columns - end,
                                           group.count,
                                           {errors + end, input->stride, false},
                                           {shares + end * input->stride, input->stride, false},
                                           targets,
                                           .out_stride = size});
        for (size_t row = 0; row < band->rows; row++)
            round_in_row(&group, band, row, targets + row * size, errors + row * input->stride + group.first);
    }
    free(group.shares);
    free(errors);
    free(targets);
}
