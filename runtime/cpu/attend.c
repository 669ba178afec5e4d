#include "runtime/cpu/cpu.h"

#include <math.h>

static size_t head_page_bytes(const backend_config *config) {
    uint32_t size = config->shape->head_size;
    return (size + value_stride(size)) * PAGE_POSITIONS * cache_element_bytes(config->cache);
}

static void grow_cache(cpu_backend *self, size_t positions) {
    const decoder_shape *shape = self->config.shape;
    while (!self->failed && self->page_count * PAGE_POSITIONS < positions) {
        uint8_t *page = pages_alloc(head_page_bytes(&self->config) * shape->layers * shape->kv_heads, "the KV cache",
                                    &self->failure);
        self->failed = !page;
        self->pages = must_reserve(self->pages, &self->page_capacity, self->page_count + 1, sizeof *self->pages);
        self->pages[self->page_count++] = page;
    }
}

void cpu_begin(backend *base, const token_batch *batch) {
    cpu_backend *self = (cpu_backend *)base;
    const decoder_shape *shape = self->config.shape;
    self->batch = *batch;
    grow_cache(self, (size_t)batch->position + batch->count);
    for (uint32_t t = 0; t < batch->count; t++) {
        float *cosines = self->rotations + (size_t)t * 2 * shape->rope_pairs, *sines = cosines + shape->rope_pairs;
        for (uint32_t i = 0; i < shape->rope_pairs; i++)
            sincosf((float)(batch->position + t) * shape->rope_frequencies[i], &sines[i], &cosines[i]);
    }
}

static void rotate(const cpu_backend *self, size_t token, float *head) {
    size_t pairs = self->config.shape->rope_pairs;
    const float *cosines = self->rotations + token * 2 * pairs, *sines = cosines + pairs;
#pragma omp simd
    for (size_t i = 0; i < pairs; i++) {
        float a = head[i], b = head[i + pairs];
        head[i] = a * cosines[i] - b * sines[i];
        head[i + pairs] = b * cosines[i] + a * sines[i];
    }
}

static cached_head head_in_cache(const cpu_backend *self, uint32_t layer, size_t kv_head) {
    const decoder_shape *shape = self->config.shape;
    size_t offset = ((size_t)layer * shape->kv_heads + kv_head) * head_page_bytes(&self->config);
    return (cached_head){self->pages, offset, shape->head_size, self->config.cache};
}

static void remember_token(const cpu_backend *self, uint32_t layer, size_t kv_head, uint32_t token, float *qkv) {
    const decoder_shape *shape = self->config.shape;
    float *key = qkv + (size_t)token * decoder_qkv_width(shape) + (shape->heads + kv_head) * shape->head_size;
    cached_head head = head_in_cache(self, layer, kv_head);
    rotate(self, token, key);
    self->kernels->remember(&head, self->batch.position + token, key, key + shape->kv_heads * shape->head_size);
}

/* The queries that share a cached head are numbered by token, then by head. Neighbours share one read of it. */
static void attend_rows(const cpu_backend *self, uint32_t layer, size_t kv_head, size_t first, size_t end, float *qkv,
                        float *out) {
    const decoder_shape *shape = self->config.shape;
    size_t group = shape->heads / shape->kv_heads;
    attention_row rows[MAX_ATTENTION_ROWS];
    for (size_t row = first; row < end; row++) {
        size_t token = row / group, start = (kv_head * group + row % group) * shape->head_size;
        float *query = qkv + token * decoder_qkv_width(shape) + start;
        rotate(self, token, query);
#pragma omp simd
        for (size_t i = 0; i < shape->head_size; i++)
            query[i] *= shape->attention_scale;
        float *result = out + token * shape->heads * shape->head_size + start;
        rows[row - first] = (attention_row){query, result, self->batch.position + (uint32_t)token + 1};
    }
    cached_head head = head_in_cache(self, layer, kv_head);
    self->kernels->attend(&head, rows, (uint32_t)(end - first));
}

void cpu_attend(backend *base, uint32_t layer, float *qkv, float *out) {
    const cpu_backend *self = (cpu_backend *)base;
    const decoder_shape *shape = self->config.shape;
    if (self->failed) return;
    size_t tokens = self->batch.count, rows = tokens * (shape->heads / shape->kv_heads);
    size_t runs = DIV_UP(rows, MAX_ATTENTION_ROWS);
#pragma omp parallel num_threads(self->threads)
    {
#pragma omp for schedule(static)
        for (size_t task = 0; task < shape->kv_heads * tokens; task++)
            remember_token(self, layer, task / tokens, (uint32_t)(task % tokens), qkv);
#pragma omp for schedule(static, 1) nowait
        for (size_t task = 0; task < shape->kv_heads * runs; task++) {
            size_t first = task % runs * MAX_ATTENTION_ROWS;
            attend_rows(self, layer, task / runs, first, MIN_OF(first + MAX_ATTENTION_ROWS, rows), qkv, out);
        }
    }
}
