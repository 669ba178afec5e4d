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

static void cpu_copy(backend *base, float *to, const float *from, size_t count) {
    (void)base;
    memcpy(to, from, count * sizeof *to);
}

bool cpu_check(cpu_backend *self, uint64_t offset, uint64_t bytes) {
    if (!self->failed) self->failed = !qfile_check(self->config.file, offset, bytes, &self->failure);
    return !self->failed;
}

static bool check_row(cpu_backend *self, const qtensor *table, uint32_t row) {
    const matrix_layout *layout = &table->layout;
    return cpu_check(self, table->offset, layout->prefix_bytes) &&
           cpu_check(self, table->offset + panel_offset(layout, row / PANEL_ROWS), layout->panel_bytes);
}

static void cpu_embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out) {
    cpu_backend *self = (cpu_backend *)base;
    const token_batch *batch = &self->batch;
    size_t width = tokens->layout.columns;
    for (uint32_t t = 0; t < batch->count; t++)
        if (!check_row(self, tokens, (uint32_t)batch->tokens[t]) ||
            (positions && !check_row(self, positions, batch->position + t)))
            return;
#pragma omp parallel for num_threads(self->threads) if (batch->count > 1)
    for (uint32_t t = 0; t < batch->count; t++) {
        float *row = out + t * width, *added = self->input.floats + t * width;
        matrix_decode_row(&tokens->layout, qfile_data(self->config.file, tokens->offset), (uint32_t)batch->tokens[t],
                          row);
        if (!positions) continue;
        matrix_decode_row(&positions->layout, qfile_data(self->config.file, positions->offset), batch->position + t,
                          added);
        for (size_t i = 0; i < width; i++)
            row[i] += added[i];
    }
}

static bool cpu_finish(backend *base, qerror *err) {
    const cpu_backend *self = (cpu_backend *)base;
    if (self->failed) *err = self->failure;
    return !self->failed;
}

static void cpu_destroy(backend *base) {
    cpu_backend *self = (cpu_backend *)base;
    for (size_t i = 0; i < self->allocations.count; i++)
        free(self->allocations.items[i]);
    for (size_t i = 0; i < self->page_count; i++)
        pages_free(self->pages[i]);
    free(self->allocations.items);
    free(self->pages);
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
    self->input.remainders = alloc_bytes(self, stretches * sizeof(remainder_stretch), err);
    self->rotations = alloc_bytes(self, (size_t)MAX_BATCH * 2 * shape->rope_pairs * sizeof(float), err);
    self->panel_outputs = alloc_bytes(self, (size_t)self->threads * 2 * MAX_BATCH * PANEL_ROWS * sizeof(float), err);
    return self->input.floats && self->input.stretches && self->input.remainders && self->rotations &&
           self->panel_outputs;
}

backend *cpu_backend_open_with(const cpu_kernels *kernels, const backend_config *config, qerror *err) {
    cpu_backend *self = must_alloc(1, sizeof *self);
    self->base = (backend){.ops = &cpu_ops, .device = "cpu", .max_batch = MAX_BATCH};
    self->config = *config;
    self->kernels = kernels;
    self->threads = (uint32_t)omp_get_max_threads();
    snprintf(self->base.description, sizeof self->base.description, "%s, %u thread%s", kernels->name, self->threads,
             self->threads == 1 ? "" : "s");
    if (alloc_scratch(self, err)) return &self->base;
    cpu_destroy(&self->base);
    return NULL;
}

backend *cpu_backend_open(const backend_config *config, qerror *err) {
    const cpu_kernels *kernels = cpu_choose_kernels(err);
    return kernels ? cpu_backend_open_with(kernels, config, err) : NULL;
}
