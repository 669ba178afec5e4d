/* The CPU back end's state, shared by the files that make it up. */
#pragma once

#include "common/memory.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/queue.h"

#include <stdatomic.h>

typedef struct {
    void **items;
    size_t count, capacity;
} allocation_list;

typedef struct {
    backend base;
    backend_config config;
    const cpu_kernels *kernels;
    uint32_t threads;
    work_queue queue; /* operations only add to it; it runs when a result is needed */
    atomic_bool failed;
    qerror failure;
    allocation_list allocations;

    token_batch batch;
    float *rotations; /* for each token of the batch, the cosines and then the sines of its angles */
    uint8_t **pages;  /* each holds PAGE_POSITIONS positions of every layer and head */
    size_t page_count, page_capacity;

    matrix_input input;   /* the memory alone; each projection lays it out its own way */
    float *panel_outputs; /* for each thread, two of [max_batch, 16] */
} cpu_backend;

/* One line more than a row needs: rows a power of two apart would compete for the same places in the cache. */
static inline size_t input_stride(size_t columns) {
    return ROUND_UP(columns, BLOCK_COLUMNS) + LINE_BYTES / sizeof(float);
}

/* Queues a check of a range of the file, unless it has passed before. */
void cpu_check(cpu_backend *self, uint64_t offset, uint64_t bytes);

void cpu_project(backend *base, const projection *what, const float *in, float *out, uint32_t count);
void cpu_begin(backend *base, const token_batch *batch);
void cpu_attend(backend *base, uint32_t layer, float *qkv, float *out);
