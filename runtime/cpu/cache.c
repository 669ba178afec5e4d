/* The memory of the KV caches, which grows by pages. */
#include "runtime/cpu/cpu.h"

#include <string.h>

size_t cpu_cache_bytes(const decoder_shape *shape, uint32_t caches, uint32_t context, cache_kind kind) {
    return head_page_bytes(shape->head_size, kind) * shape->kv_heads * caches * DIV_UP(context, PAGE_POSITIONS);
}

void cpu_grow_cache(cpu_backend *self, size_t positions) {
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

cached_head cpu_cached_head(const cpu_backend *self, size_t cache, size_t kv_head) {
    const decoder_shape *shape = self->config.shape;
    size_t offset = (cache * shape->kv_heads + kv_head) * head_page_bytes(shape->head_size, self->config.cache);
    return (cached_head){self->pages, offset, shape->head_size, self->config.cache};
}

typedef struct {
    const cpu_backend *self;
    size_t to, from;
} copy_job;

static void copy_page(const void *context, size_t page, uint32_t) {
    const copy_job *job = context;
    const backend_config *config = &job->self->config;
    size_t bytes = cpu_cache_bytes(config->shape, 1, PAGE_POSITIONS, config->cache);
    memcpy(job->self->pages[page] + job->to * bytes, job->self->pages[page] + job->from * bytes, bytes);
}

void cpu_copy_cache(backend *base, uint32_t to, uint32_t from, uint32_t positions) {
    cpu_backend *self = (cpu_backend *)base;
    copy_job job = {self, to, from};
    if (!self->failed) queue_add(&self->queue, copy_page, DIV_UP(positions, PAGE_POSITIONS), &job, sizeof job);
}
