#include "runtime/cpu/cpu.h"
#include "runtime/cpu/isa.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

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
    queue_run(&self->queue);
    arena_free(&self->groups);
}

static void cpu_copy(backend *base, float *to, const float *from, size_t count) {
    run_queue(base);
    memcpy(to, from, count * sizeof *to);
}

static void check_bytes(cpu_backend *self, uint64_t offset, uint64_t bytes) {
    qerror damage;
    if (!qfile_check(self->config.file, offset, bytes, &damage) && !atomic_exchange(&self->failed, true))
        self->failure = damage;
}

void cpu_check_panels(cpu_backend *self, const qtensor *matrix, uint32_t slice, row_range panels) {
    const matrix_layout *layout = &matrix->layout;
    uint64_t start = slice_offset(matrix, slice);
    check_bytes(self, start, layout->prefix_bytes);
    check_bytes(self, start + panel_offset(layout, panels.first), (panels.end - panels.first) * layout->panel_bytes);
}

static void find_angles(const rope_table *rope, uint32_t pairs, uint32_t position, float *angles) {
    for (float *cosine = angles, *sine = angles + pairs; cosine < angles + pairs; cosine++, sine++) {
        sincosf((float)position * rope->frequencies[cosine - angles], sine, cosine);
        *cosine *= rope->gain;
        *sine *= rope->gain;
    }
}

static void cpu_begin(backend *base, const token_batch *batch) {
    cpu_backend *self = (cpu_backend *)base;
    const decoder_shape *shape = self->config.shape;
    run_queue(base);
    self->batch = *batch;
    cpu_grow_cache(self, (size_t)batch->position + batch->count);
    for (uint32_t t = 0; t < batch->count; t++)
        for (uint32_t rope = 0; rope < shape->rope_count; rope++)
            find_angles(&shape->ropes[rope], shape->rope_pairs, batch->position + t, cpu_angles(self, t, rope));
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
    free(self->partials);
    free(self->slices_done);
    queue_free(&self->queue);
    arena_free(&self->groups);
    free(self);
}

static const backend_ops cpu_ops = {
    .alloc = cpu_alloc,
    .upload = cpu_copy,
    .download = cpu_copy,
    .begin = cpu_begin,
    .embed = cpu_embed,
    .project = cpu_project,
    .project_group = cpu_project_group,
    .attend = cpu_attend,
    .normalize = cpu_normalize,
    .blend = cpu_blend,
    .copy_cache = cpu_copy_cache,
    .finish = cpu_finish,
    .destroy = cpu_destroy,
};

static bool alloc_input(cpu_backend *self, size_t tokens, input_memory *input, qerror *err) {
    size_t widest = decoder_widest_input(self->config.shape);
    size_t runs = DIV_UP(widest, RUN_COLUMNS) * 2 * tokens;
    input->floats = alloc_bytes(self, input_stride(widest) * tokens * sizeof(float), err);
    for (size_t form = 0; form < TERM_FORMS; form++) {
        input->runs[form] = alloc_bytes(self, runs * sizeof(term_run), err);
        if (!input->runs[form]) return false;
    }
    input->shorts = alloc_bytes(self, DIV_UP(widest, BLOCK_COLUMNS) * tokens * sizeof(short_block), err);
    return input->floats && input->shorts;
}

static bool alloc_scratch(cpu_backend *self, qerror *err) {
    const decoder_shape *shape = self->config.shape;
    self->slices_done = must_alloc(wanted_tasks(self), sizeof *self->slices_done);
    self->angles = alloc_bytes(self, sizeof(float[MAX_BATCH][MAX_ROPES][2]) * shape->rope_pairs, err);
    self->slopes = alloc_bytes(self, shape->heads * sizeof(float), err);
    self->scratch = alloc_bytes(self, self->queue.threads * sizeof *self->scratch, err);
    if (!self->angles || !self->slopes || !self->scratch) return false;
    for (uint32_t head = 0; head < shape->heads; head++)
        self->slopes[head] = decoder_alibi_slope(shape, head);
    for (thread_scratch *own = self->scratch; own < self->scratch + self->queue.threads; own++) {
        *own = (thread_scratch){.results = alloc_bytes(self, sizeof(float[MAX_BANDS][2 * MAX_BATCH][BAND_ROWS]), err)};
        if (!own->results || !alloc_input(self, 1, &own->input, err)) return false;
    }
    return alloc_input(self, (size_t)MAX_BATCH * (1 + shape->chosen), &self->input, err);
}

backend *cpu_backend_open_with(const cpu_kernels *kernels, const backend_config *config, qerror *err) {
    cpu_backend *self = must_alloc(1, sizeof *self);
    self->base = (backend){
        .ops = &cpu_ops, .device = "cpu", .max_batch = MAX_BATCH, .guess_cost = 0.25, .ignores_batching = true};
    self->config = *config;
    self->kernels = kernels;
    self->queue = queue_make((uint32_t)omp_get_max_threads());
    snprintf(self->base.description, sizeof self->base.description, "%s, %u thread%s", kernels->math.name,
             self->queue.threads, self->queue.threads == 1 ? "" : "s");
    if (alloc_scratch(self, err)) return &self->base;
    cpu_destroy(&self->base);
    return NULL;
}

backend *cpu_backend_open(const backend_config *config, qerror *err) {
    const cpu_kernels *kernels = cpu_choose_kernels(err);
    return kernels ? cpu_backend_open_with(kernels, config, err) : NULL;
}
