/* The operations that are one task for each row. */
#include "format/decode.h"
#include "runtime/cpu/cpu.h"

#include <string.h>

static void add_row(const float *restrict row, float weight, size_t width, float *restrict out) {
#pragma omp simd
    for (size_t i = 0; i < width; i++)
        out[i] += weight * row[i];
}

typedef struct {
    cpu_backend *self;
    const qtensor *tokens, *positions;
    float *out;
} embed_job;

static const float *look_up(cpu_backend *self, const qtensor *table, uint32_t row, uint32_t thread) {
    float *values = self->scratch[thread].input.floats;
    cpu_check_panels(self, table, 0, (row_range){row / PANEL_ROWS, row / PANEL_ROWS + 1});
    matrix_decode_row(&table->layout, qfile_data(self->config.file, table->offset), row, values);
    return values;
}

static void embed_token(const void *context, size_t token, uint32_t thread) {
    const embed_job *job = context;
    const token_batch *batch = &job->self->batch;
    const decoder_shape *shape = job->self->config.shape;
    size_t width = (job->tokens ? job->tokens : job->positions)->layout.columns;
    uint32_t position_row = shape->first_position_row + batch->position + (uint32_t)token % batch->count;
    float *row = memset(job->out + token * width, 0, width * sizeof *row);
    if (job->tokens)
        add_row(look_up(job->self, job->tokens, (uint32_t)batch->tokens[token], thread), shape->embedding_scale, width,
                row);
    if (job->positions) add_row(look_up(job->self, job->positions, position_row, thread), 1, width, row);
}

void cpu_embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out) {
    cpu_backend *self = (cpu_backend *)base;
    embed_job job = {.self = self, .tokens = tokens, .positions = positions};
    job.out = out;
    queue_add(&self->queue, embed_token, batch_rows(&self->batch), &job, sizeof job);
}

typedef struct {
    const cpu_backend *self;
    const float *in;
    float *out;
    norm_vectors norm;
    row_blend blend;
} rows_job;

static void normalize_row(const void *context, size_t row, uint32_t thread) {
    const rows_job *job = context;
    const decoder_shape *shape = job->self->config.shape;
    float *normalized = job->self->scratch[thread].input.floats, *out = job->out + row * shape->width;
    job->self->kernels->math.normalize(shape, job->norm, job->in + row * shape->width, shape->width, normalized);
    if (job->in == job->out)
        memcpy(out, normalized, shape->width * sizeof *out);
    else
        add_row(normalized, 1, shape->width, out);
}

void cpu_normalize(backend *base, norm_vectors norm, const float *in, float *out, uint32_t count) {
    cpu_backend *self = (cpu_backend *)base;
    rows_job job = {self, in, .norm = norm};
    job.out = out;
    queue_add(&self->queue, normalize_row, count, &job, sizeof job);
}

static void blend_row(const void *context, size_t row, uint32_t) {
    const rows_job *job = context;
    const row_share *shares = job->blend.shares + row * job->blend.terms;
    size_t width = job->self->config.shape->width;
    float *out = job->out + row * width;
    if (!job->blend.adds) memset(out, 0, width * sizeof *out);
    for (uint32_t i = 0; i < job->blend.terms; i++)
        add_row(job->in + shares[i].row * width, shares[i].weight, width, out);
}

void cpu_blend(backend *base, const row_blend *how, const float *in, float *out) {
    cpu_backend *self = (cpu_backend *)base;
    rows_job job = {self, in, .blend = *how};
    job.out = out;
    queue_add(&self->queue, blend_row, how->count, &job, sizeof job);
}
