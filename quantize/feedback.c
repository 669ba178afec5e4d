#include "quantize/feedback.h"

#include "format/rotation.h"
#include "quantize/cholesky.h"
#include "quantize/grid.h"

#include <stdlib.h>

enum { TILE = MAX_GROUP, TILE_STRIDE = TILE + PANEL_ROWS, GROUP_SIZES = 4 };

/* Each variance gains this much of itself, and as much of a typical one. That is far more than GPTQ usually gets, and
 * keeps the errors from being pushed where the calibration text only happened not to look. */
#define DAMPING 0.4F

typedef struct {
    const covariance *input;
    bool rotated;
    float *factors;   /* of each channel, which bring the typical variance to 1 */
    float *variances; /* damped */
    uint32_t *places;
} factor_job;

float damp_variances(float *variances, size_t channels) {
    double logs = 0, live = 0;
    for (size_t i = 0; i < channels; i++) {
        if (variances[i] < FLT_MIN) continue;
        logs += logf(variances[i]);
        live++;
    }
    float typical = (float)exp(logs / fmax(live, 1));
    for (size_t i = 0; i < channels; i++) {
        float relative = variances[i] < FLT_MIN ? 1 : variances[i] / typical; /* other text may well use a dead one */
        variances[i] = relative + DAMPING * (relative + 1);
    }
    return typical;
}

static void measure_channels(factor_job *job, const float *column_factors) {
    size_t channels = job->input->channels;
    for (size_t i = 0; i < channels; i++) {
        job->factors[i] = column_factors ? 1 / column_factors[i] : 1;
        job->variances[i] = covariance_row(job->input, i)[i] * job->factors[i] * job->factors[i];
    }
    float deviation = sqrtf(damp_variances(job->variances, channels));
    for (size_t i = 0; i < channels; i++)
        job->factors[i] /= deviation;
}

/* From the largest group that holds the column down to the column alone: the highest variance in each. */
typedef struct {
    float peaks[GROUP_SIZES + 1];
    uint32_t column;
} column_rank;

static size_t group_size(size_t level) {
    return level < GROUP_SIZES ? MAX_GROUP >> level : 1;
}

static int compare_ranks(const void *first, const void *second) {
    const column_rank *a = first, *b = second;
    size_t level = 0;
    while (level < GROUP_SIZES && a->column / group_size(level) == b->column / group_size(level))
        level++;
    if (a->peaks[level] != b->peaks[level]) return a->peaks[level] > b->peaks[level] ? 1 : -1;
    return (a->column > b->column) - (a->column < b->column);
}

/* The columns that matter most are rounded first, while many others can still make up for them. Within a rotated
 * block, all matter alike. */
static void choose_order(const factor_job *job, uint32_t *order) {
    size_t channels = job->input->channels;
    column_rank *ranks = must_alloc(channels, sizeof *ranks);
    for (size_t level = 0; level <= GROUP_SIZES; level++) {
        size_t size = MAX_OF(group_size(level), job->rotated ? ROTATION_COLUMNS : 1);
        for (size_t first = 0; first < channels; first += size) {
            size_t count = MIN_OF(size, channels - first);
            float peak = largest_magnitude(job->variances + first, count);
            for (size_t i = first; i < first + count; i++) {
                ranks[i].peaks[level] = peak;
                ranks[i].column = (uint32_t)i;
            }
        }
    }
    qsort(ranks, channels, sizeof *ranks, compare_ranks);
    for (uint32_t place = 0; place < channels; place++) {
        order[place] = ranks[place].column;
        job->places[ranks[place].column] = place;
    }
    free(ranks);
}

/* Damps and rotates one tile of the covariance, and puts it in order. It arrives transposed, which the symmetry allows.
 */
static void place_tile(const factor_job *job, size_t first_row, size_t first_column, float *scratch, feedback *out) {
    size_t rows = MIN_OF(TILE, out->columns - first_row), columns = MIN_OF(TILE, out->columns - first_column);
    float *read = scratch, *turned = scratch + TILE * TILE_STRIDE;
    for (size_t c = 0; c < columns; c++) {
        const float *from = covariance_row(job->input, first_column + c) + first_row;
        float *to = read + c * TILE_STRIDE;
        for (size_t r = 0; r < rows; r++)
            to[r] = from[r] * job->factors[first_row + r] * job->factors[first_column + c];
        if (first_row == first_column) to[c] = job->variances[first_column + c];
        if (job->rotated) rotate_row(to, rows);
    }
    transpose(read, TILE_STRIDE, columns, rows, turned, TILE_STRIDE);
    for (size_t r = 0; r < rows; r++) {
        float *from = turned + r * TILE_STRIDE, *to = out->shares + job->places[first_row + r] * out->stride;
        if (job->rotated) rotate_row(from, columns);
        for (size_t c = 0; c < columns; c++)
            to[job->places[first_column + c]] = from[c];
    }
}

static void place_covariance(const factor_job *job, feedback *out) {
#pragma omp parallel
    {
        float *scratch = must_resize(NULL, 2 * TILE * TILE_STRIDE, sizeof *scratch);
#pragma omp for collapse(2) schedule(dynamic)
        for (size_t row = 0; row < out->columns; row += TILE)
            for (size_t column = 0; column < out->columns; column += TILE)
                if (job->places[row] >= job->places[column]) place_tile(job, row, column, scratch, out);
        free(scratch);
    }
}

static void take_out_pivots(feedback *self) {
    float *inverses = must_alloc(self->columns, sizeof *inverses);
    for (size_t j = 0; j < self->columns; j++) {
        float root = self->shares[j * self->stride + j];
        self->pivots[j] = root * root;
        inverses[j] = 1 / root;
    }
#pragma omp parallel for schedule(dynamic, TILE)
    for (size_t i = 0; i < self->columns; i++)
        for (size_t j = 0; j < i; j++)
            self->shares[i * self->stride + j] *= inverses[j];
    free(inverses);
}

bool feedback_make(feedback *self, const host_math *math, const covariance *input, const float *column_factors,
                   bool rotated, qerror *err) {
    size_t columns = input->channels;
    *self = (feedback){math,
                       columns,
                       input->stride,
                       must_alloc(columns, sizeof *self->order),
                       pages_alloc(columns * input->stride * sizeof(float), "a covariance's factor", err),
                       must_alloc(columns, sizeof *self->pivots)};
    if (!self->shares) return false;
    arena memory = {0};
    factor_job job = {input, rotated, arena_alloc(&memory, columns, sizeof(float)),
                      arena_alloc(&memory, columns, sizeof(float)), arena_alloc(&memory, columns, sizeof(uint32_t))};
    measure_channels(&job, column_factors);
    choose_order(&job, self->order);
    place_covariance(&job, self);
    arena_free(&memory);
    if (!cholesky(math, self->shares, columns, self->stride))
        return fail(err, "its input's covariance is not positive semidefinite");
    take_out_pivots(self);
    return true;
}

void feedback_free(feedback *self) {
    free(self->order);
    pages_free(self->shares);
    free(self->pivots);
    *self = (feedback){0};
}
