/* Norms and projections in reverse. */
#include "quantize/gradient.h"
#include "quantize/source_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WEIGHTS_AT_ONCE = 1 << 22 };

#define SLOPE_STEP 0x1p-6F

void norm_gradient(const decoder_shape *shape, norm_vectors norm, const float *in, size_t columns,
                   const float *out_gradient, float *in_gradient) {
    float mean = 0, squares = 0, along_ones = 0, along_row = 0, each = 1 / (float)columns;
    for (size_t i = 0; shape->norm == NORM_LAYER && i < columns; i++) {
        mean += in[i] * each;
        along_ones += out_gradient[i] * norm.gain[i] * each;
    }
#pragma omp simd reduction(+ : squares, along_row)
    for (size_t i = 0; i < columns; i++) {
        squares += (in[i] - mean) * (in[i] - mean) * each;
        along_row += out_gradient[i] * norm.gain[i] * (in[i] - mean) * each;
    }
    float variance = squares + shape->norm_epsilon, factor = 1 / sqrtf(variance);
    for (size_t i = 0; i < columns; i++)
        in_gradient[i] +=
            factor * (out_gradient[i] * norm.gain[i] - along_ones - (in[i] - mean) * along_row / variance);
}

/* Replaces a token's products by their gradients. The slope of the activation is measured on the runtime's own kernel,
 * so that no formula is written twice. `scratch` has room for two padded rows. */
static void undo_output(const gradient_job *job, output_mode mode, const float *out_gradient, size_t width,
                        float *products, float *scratch) {
    const decoder_shape *shape = &job->stock->network.shape;
    if (mode == OUTPUT_CAP) {
        for (size_t i = 0; i < width; i++)
            products[i] = out_gradient[i] / powf(coshf(products[i] / shape->logit_cap), 2);
        return;
    }
    size_t padded = ROUND_UP(width, PANEL_ROWS);
    float *above = scratch, *below = scratch + padded, *partners = mode == OUTPUT_GATE ? products + width : NULL;
    for (size_t i = 0; i < width; i++) {
        above[i] = products[i] + SLOPE_STEP;
        below[i] = products[i] - SLOPE_STEP;
    }
    job->math->activate(shape->activation, scratch, NULL, 2 * padded);
    for (size_t i = 0; i < width; i++)
        products[i] = out_gradient[i] * (above[i] - below[i]) / (2 * SLOPE_STEP);
    for (size_t i = 0; partners && i < width; i++) {
        products[i] *= partners[i];
        partners[i] = out_gradient[i] * (above[i] + below[i]) / 2;
    }
}

/* The fused operation kept none of its products, so they are made again. */
static bool find_product_gradients(const gradient_job *job, const projection *what, const float *in, uint32_t count,
                                   const float *out_gradient, float *gradients, qerror *err) {
    projection plain = *what;
    plain.output = OUTPUT_STORE;
    job->device->ops->project(job->device, &plain, in, gradients, count);
    if (!job->device->ops->finish(job->device, err)) return false;
    size_t width = projection_width(what), rows = projection_width(&plain);
#pragma omp parallel
    {
        float *scratch = must_alloc(2 * ROUND_UP(width, PANEL_ROWS), sizeof *scratch);
#pragma omp for
        for (size_t t = 0; t < count; t++)
            undo_output(job, what->output, out_gradient + t * width, width, gradients + t * rows, scratch);
        free(scratch);
    }
    return true;
}

static float mean_square(const float *values, size_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sum / (float)count;
}

static void add_concerns(const float *weights, size_t rows, size_t columns, operand gradients, size_t count,
                         float *concerns) {
    float *variances = must_alloc(rows, sizeof *variances);
#pragma omp parallel
    {
#pragma omp for
        for (size_t r = 0; r < rows; r++)
            variances[r] = mean_square(weights + r * columns, columns);
#pragma omp for
        for (size_t t = 0; t < count; t++) {
            const float *gradient = gradients.values + t * gradients.stride;
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (size_t r = 0; r < rows; r++)
                sum += variances[r] * gradient[r] * gradient[r];
            concerns[t] += sum;
        }
    }
    free(variances);
}

/* Some tokens on their way back through the matrices of one projection. */
typedef struct {
    uint32_t count;
    const float *inputs;
    float *input_gradients;
} returning_tokens;

static bool return_through(const gradient_job *job, const linear_part *part, operand gradients, returning_tokens tokens,
                           qerror *err) {
    const matrix_layout *layout = &part->weight->layout;
    size_t columns = layout->columns;
    uint32_t step = (uint32_t)ROUND_UP(DIV_UP(WEIGHTS_AT_ONCE, columns), PANEL_ROWS);
    float *weights = must_resize(NULL, MIN_OF(step, layout->rows) * columns, sizeof *weights);
    float *concerns = must_alloc(tokens.count, sizeof *concerns);
    source_matrix matrix;
    bool ok = source_matrix_open(&matrix, job->stock, inventory_index(job->stock, part->weight), part->slice, err);
    for (uint32_t first = 0; ok && first < layout->rows; first += step) {
        uint32_t rows = MIN_OF(step, layout->rows - first);
        operand own = {gradients.values + first, .stride = gradients.stride};
        ok = source_matrix_read(&matrix, first, rows, weights, err);
        if (!ok) break;
        add_concerns(weights, rows, columns, own, tokens.count, concerns);
        add_product(job->math, (product){tokens.count,
                                         rows,
                                         columns,
                                         own,
                                         {weights, columns, false},
                                         tokens.input_gradients,
                                         .out_stride = columns});
    }
    if (ok) job->watcher.see(job->watcher.context, part->weight, tokens.inputs, concerns, tokens.count);
    source_matrix_close(&matrix);
    free(weights);
    free(concerns);
    return ok;
}

bool projection_gradient(const gradient_job *job, const projection *what, const float *in, uint32_t count,
                         const float *out_gradient, float *in_gradient, qerror *err) {
    const decoder_shape *shape = &job->stock->network.shape;
    size_t columns = what->parts[0].weight->layout.columns;
    operand gradients = {out_gradient, .stride = projection_width(what) << (what->output == OUTPUT_GATE)};
    bool is_linear = what->output == OUTPUT_STORE || what->output == OUTPUT_ADD;
    float *remade = is_linear ? NULL : must_resize(NULL, count * gradients.stride, sizeof *remade);
    float *normalized = what->norm.gain ? must_alloc(2 * columns * count, sizeof *normalized) : NULL;
    returning_tokens tokens = {count, in, in_gradient};
    if (remade) gradients.values = remade;
    if (normalized) tokens = (returning_tokens){count, normalized, normalized + count * columns};
    for (size_t t = 0; normalized && t < count; t++)
        job->math->normalize(shape, what->norm, in + t * columns, (uint32_t)columns, normalized + t * columns);

    bool ok = is_linear || find_product_gradients(job, what, in, count, out_gradient, remade, err);
    for (const linear_part *part = what->parts; ok && part < what->parts + what->count; part++) {
        ok = return_through(job, part, gradients, tokens, err);
        gradients.values += part->weight->layout.rows;
    }
    for (size_t at = 0; ok && normalized && at < count * columns; at += columns)
        norm_gradient(shape, what->norm, in + at, columns, tokens.input_gradients + at, in_gradient + at);
    free(remade);
    free(normalized);
    return ok;
}
