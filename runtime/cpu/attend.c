#include "runtime/cpu/cpu.h"

#include <math.h>

static size_t head_page_bytes(const decoder_shape *shape, cache_kind kind) {
    return (shape->head_size + value_stride(shape->head_size)) * PAGE_POSITIONS * cache_element_bytes(kind);
}

size_t cpu_cache_bytes(const decoder_shape *shape, uint32_t caches, uint32_t context, cache_kind kind) {
    return head_page_bytes(shape, kind) * shape->kv_heads * caches * DIV_UP(context, PAGE_POSITIONS);
}

static void grow_cache(cpu_backend *self, size_t positions) {
    const backend_config *config = &self->config;
    size_t page_bytes = cpu_cache_bytes(config->shape, config->shape->layers, PAGE_POSITIONS, config->cache);
    while (!self->failed && self->page_count * PAGE_POSITIONS < positions) {
        uint8_t *page = config->cache_memory ? config->cache_memory + self->page_count * page_bytes
                                             : pages_alloc(page_bytes, "the KV cache", &self->failure);
        self->failed = !page;
        self->pages = must_reserve(self->pages, &self->page_capacity, self->page_count + 1, sizeof *self->pages);
        self->pages[self->page_count++] = page;
    }
}

void cpu_begin(backend *base, const token_batch *batch) {
    cpu_backend *self = (cpu_backend *)base;
    const decoder_shape *shape = self->config.shape;
    queue_run(&self->queue, self->threads);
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
    size_t offset = ((size_t)layer * shape->kv_heads + kv_head) * head_page_bytes(shape, self->config.cache);
    return (cached_head){self->pages, offset, shape->head_size, self->config.cache};
}

typedef struct {
    const cpu_backend *self;
    uint32_t layer;
    float *qkv, *out;
} attention_job;

/* A task is one head over the batch's part of one page, so that no two threads write to one line of keys. */
static void remember_tokens(const void *context, size_t task, uint32_t thread) {
    const attention_job *job = context;
    const cpu_backend *self = job->self;
    const decoder_shape *shape = self->config.shape;
    size_t kv_head = task % shape->kv_heads, start = self->batch.position;
    size_t page_start = (start / PAGE_POSITIONS + task / shape->kv_heads) * PAGE_POSITIONS;
    size_t end = MIN_OF(page_start + PAGE_POSITIONS, start + self->batch.count);
    cached_head head = head_in_cache(self, job->layer, kv_head);
    (void)thread;
    for (size_t position = MAX_OF(page_start, start); position < end; position++) {
        float *key =
            job->qkv + (position - start) * decoder_qkv_width(shape) + (shape->heads + kv_head) * shape->head_size;
        rotate(self, position - start, key);
        self->kernels->remember(&head, (uint32_t)position, key, key + shape->kv_heads * shape->head_size);
    }
}

static size_t rows_of_kv_head(const cpu_backend *self) {
    return (size_t)self->batch.count * (self->config.shape->heads / self->config.shape->kv_heads);
}

/* The queries that share a cached head are numbered by token, then by head. A task is a run of them, which share one
 * read of it. The last run sees the most positions, so it goes first. */
static void attend_rows(const void *context, size_t task, uint32_t thread) {
    const attention_job *job = context;
    const cpu_backend *self = job->self;
    const decoder_shape *shape = self->config.shape;
    size_t group = shape->heads / shape->kv_heads, runs = DIV_UP(rows_of_kv_head(self), MAX_ATTENTION_ROWS);
    size_t kv_head = task / runs, first = (runs - 1 - task % runs) * MAX_ATTENTION_ROWS;
    size_t end = MIN_OF(first + MAX_ATTENTION_ROWS, rows_of_kv_head(self));
    attention_row rows[MAX_ATTENTION_ROWS];
    (void)thread;
    for (size_t row = first; row < end; row++) {
        size_t token = row / group, start = (kv_head * group + row % group) * shape->head_size;
        float *query = job->qkv + token * decoder_qkv_width(shape) + start;
        rotate(self, token, query);
#pragma omp simd
        for (size_t i = 0; i < shape->head_size; i++)
            query[i] *= shape->attention_scale;
        float *result = job->out + token * shape->heads * shape->head_size + start;
        rows[row - first] = (attention_row){query, result, self->batch.position + (uint32_t)token + 1};
    }
    cached_head head = head_in_cache(self, job->layer, kv_head);
    self->kernels->attend(&head, rows, (uint32_t)(end - first));
}

void cpu_attend(backend *base, uint32_t layer, float *qkv, float *out) {
    cpu_backend *self = (cpu_backend *)base;
    if (self->failed) return; /* the cache may lack a page */
    attention_job job = {.self = self, .layer = layer};
    job.qkv = qkv;
    job.out = out;
    size_t kv_heads = self->config.shape->kv_heads;
    size_t pages = DIV_UP(self->batch.position % PAGE_POSITIONS + self->batch.count, PAGE_POSITIONS);
    queue_add(&self->queue, remember_tokens, kv_heads * pages, &job, sizeof job);
    queue_add(&self->queue, attend_rows, kv_heads * DIV_UP(rows_of_kv_head(self), MAX_ATTENTION_ROWS), &job,
              sizeof job);
}
