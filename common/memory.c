#include "common/memory.h"

#include <errno.h>
#include <stdarg.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    ARENA_BLOCK_BYTES = 64 << 10,
    PAGES_HEADER_BYTES = 4096, /* holds the mapping's length, and keeps the alignment */
};

struct arena_block {
    struct arena_block *older;
    size_t used, capacity;
    alignas(max_align_t) unsigned char bytes[];
};

void *must(void *allocation) {
    if (allocation) return allocation;
#pragma omp critical(out_of_memory) /* one thread reports it and cleans up, while the others wait */
    {
        fprintf(stderr, "%s: out of memory; free some, or raise the process's limit\n", program_invocation_short_name);
        exit(EXIT_FAILURE);
    }
    unreachable();
}

void *must_alloc(size_t count, size_t size) {
    return must(calloc(MAX_OF(count, 1), size));
}

void *must_resize(void *items, size_t count, size_t size) {
    return must(reallocarray(items, MAX_OF(count, 1), size));
}

char *must_format_list(const char *format, va_list args) {
    char *text;
    return must(vasprintf(&text, format, args) < 0 ? NULL : text);
}

char *must_format(const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *text = must_format_list(format, args);
    va_end(args);
    return text;
}

void *must_reserve(void *items, size_t *capacity, size_t needed, size_t size) {
    if (items && needed <= *capacity) return items;
    *capacity = MAX_OF(needed, MAX_OF(2 * *capacity, 16));
    return must_resize(items, *capacity, size);
}

void *pages_alloc(size_t bytes, const char *purpose, qerror *err) {
    size_t length = bytes + PAGES_HEADER_BYTES;
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) {
        error_set(err, "not enough memory for %s (%zu bytes)", purpose, bytes);
        return NULL;
    }
    memcpy(mapping, &length, sizeof length);
    return mapping + PAGES_HEADER_BYTES;
}

void pages_free(void *pages) {
    if (!pages) return;
    char *mapping = (char *)pages - PAGES_HEADER_BYTES;
    size_t length;
    memcpy(&length, mapping, sizeof length);
    munmap(mapping, length);
}

void pages_release(void *start, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)start % page;
    if (bytes > skipped) madvise((char *)start + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}

void *arena_alloc(arena *pool, size_t count, size_t size) {
    uint64_t bytes;
    if (ckd_mul(&bytes, count, size) || bytes > SIZE_MAX / 2) must(NULL);
    bytes = ROUND_UP(bytes, alignof(max_align_t));
    struct arena_block *block = pool->newest;
    if (!block || block->capacity - block->used < bytes) {
        size_t capacity = MAX_OF(bytes, ARENA_BLOCK_BYTES);
        block = must_alloc(1, sizeof *block + capacity);
        block->older = pool->newest;
        block->capacity = capacity;
        pool->newest = block;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

char *arena_format(arena *pool, const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *text = must_format_list(format, args);
    va_end(args);
    size_t size = strlen(text) + 1;
    char *copy = memcpy(arena_alloc(pool, size, 1), text, size);
    free(text);
    return copy;
}

void arena_free(arena *pool) {
    while (pool->newest) {
        struct arena_block *block = pool->newest;
        pool->newest = block->older;
        free(block);
    }
}
