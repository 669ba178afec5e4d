#include "format/decode.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cpu/isa.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BATCH = 256 };

static void *alloc_bytes(cpu_backend *self, size_t bytes, qerror *err) {
    void *memory = aligned_alloc(LINE_BYTES, ROUND_UP(bytes + 1, LINE_BYTES));
    if (!memory) {
        error_set(err, "not enough memory for %s of activations", text_of_bytes(bytes).text);
        return NULL;
    }
    allocation_list *list = &self->allocations;
    list->items = must_reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    return list->items[list->count++] = memory;
}

static float *cpu_alloc(backend *base, size_t count, qerror *err) {
    return alloc_bytes((cpu_backend *)base, count * sizeof(float), err);
}

static void run_queue(backend *base) {
    cpu_backend *self = (cpu_backend *)base;
    queue_run(&self->queue, self->threads);
}

static void cpu_copy(backend *base, float *to, const float *from, size_t count) {
    run_queue(base);
    memcpy(to, from, count * sizeof *to);
}

/* Kernels may go on to read damaged bytes: any bytes are safe for them, and finish() then fails. */
static void check_now(cpu_backend *self, chunk_range chunks) {
    qerror damage;
    if (!qfile_check_chunks(self->config.file, chunks, &damage) && !atomic_exchange(&self->failed, true))
        self->failure = damage;
}

typedef struct {
    cpu_backend *self;
    size_t first_chunk;
} check_job;

static void check_chunk(const void *context, size_t task, uint32_t thread) {
    const check_job *job = context;
    (void)thread;
    check_now(job->self, (chunk_range){job->first_chunk + task, job->first_chunk + task + 1});
}

void cpu_check(cpu_backend *self, uint64_t offset, uint64_t bytes) {
    chunk_range chunks = qfile_unchecked_chunks(self->config.file, offset, bytes);
    check_job job = {self, chunks.first};
    if (chunks.first < chunks.end) queue_add(&self->queue, check_chunk, chunks.end - chunks.first, &job, sizeof job);
}

typedef struct {
    cpu_backend *self;
    const qtensor *tokens, *positions;
    float *out;
} embed_job;

static void look_up(cpu_backend *self, const qtensor *table, uint32_t row, float *values) {
    const qfile *file = self->config.file;
    const matrix_layout *layout = &table->layout;
    uint64_t panel = table->offset + panel_offset(layout, row / PANEL_ROWS);
    check_now(self, qfile_unchecked_chunks(file, table->offset, layout->prefix_bytes));
    check_now(self, qfile_unchecked_chunks(file, panel, layout->panel_bytes));
    matrix_decode_row(layout, qfile_data(file, table->offset), row, values);
}

static void embed_token(const void *context, size_t token, uint32_t thread) {
    const embed_job *job = context;
    const token_batch *batch = &job->self->batch;
    size_t width = job->tokens->layout.columns;
    float *row = job->out + token * width, *added = job->self->input.floats + token * width;
    (void)thread;
    look_up(job->self, job->tokens, (uint32_t)batch->tokens[token], row);
    if (!job->positions) return;
    look_up(job->self, job->positions, batch->position + (uint32_t)token, added);
    for (size_t i = 0; i < width; i++)
        row[i] += added[i];
}

static void cpu_embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out) {
    cpu_backend *self = (cpu_backend *)base;
    embed_job job = {.self = self, .tokens = tokens, .positions = positions};
    job.out = out;
    queue_add(&self->queue, embed_token, self->batch.count, &job, sizeof job);
}

static bool cpu_finish(backend *base, qerror *err) {
    const cpu_backend *self = (cpu_backend *)base;
    run_queue(base);
    if (self->failed) *err = self->failure;
    return !self->failed;
}

static void cpu_destroy(backend *base) {
    cpu_backend *self = (cpu_backend *)base;
    for (size_t i = 0; i < self->allocations.count; i++)
        free(self->allocations.items[i]);
    for (size_t i = 0; i < self->page_count && !self->config.cache_memory; i++)
        pages_free(self->pages[i]);
    free(self->allocations.items);
    free(self->pages);
    queue_free(&self->queue);
    free(self);
}

static const backend_ops cpu_ops = {
    .alloc = cpu_alloc,
    .upload = cpu_copy,
    .download = cpu_copy,
    .begin = cpu_begin,
    .embed = cpu_embed,
    .project = cpu_project,
    .attend = cpu_attend,
    .finish = cpu_finish,
    .destroy = cpu_destroy,
};

static bool alloc_scratch(cpu_backend *self, qerror *err) {
    const decoder_shape *shape = self->config.shape;
    size_t widest = MAX_OF(MAX_OF(shape->width, shape->mlp_width), shape->heads * shape->head_size);
    size_t stretches = DIV_UP(widest, STRETCH_COLUMNS) * MAX_BATCH;
    self->input.floats = alloc_bytes(self, input_stride(widest) * MAX_BATCH * sizeof(float), err);
    self->input.stretches = alloc_bytes(self, stretches * sizeof(input_stretch), err);
    self->rotations = alloc_bytes(self, (size_t)MAX_BATCH * 2 * shape->rope_pairs * sizeof(float), err);
    self->panel_outputs = alloc_bytes(self, (size_t)self->threads * 2 * MAX_BATCH * PANEL_ROWS * sizeof(float), err);
    return self->input.floats && self->input.stretches && self->rotations && self->panel_outputs;
}

backend *cpu_backend_open_with(const cpu_kernels *kernels, const backend_config *config, qerror *err) {
    cpu_backend *self = must_alloc(1, sizeof *self);
    self->base = (backend){.ops = &cpu_ops, .device = "cpu", .max_batch = MAX_BATCH};
    self->config = *config;
    self->kernels = kernels;
    self->threads = (uint32_t)omp_get_max_threads();
    snprintf(self->base.description, sizeof self->base.description, "%s, %u thread%s", kernels->math.name,
             self->threads, self->threads == 1 ? "" : "s");
    if (alloc_scratch(self, err)) return &self->base;
    cpu_destroy(&self->base);
    return NULL;
}

backend *cpu_backend_open(const backend_config *config, qerror *err) {
    const cpu_kernels *kernels = cpu_choose_kernels(err);
    return kernels ? cpu_backend_open_with(kernels, config, err) : NULL;
}
