/* The CPU back end's state, shared by the files that make it up. */
#pragma once

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/queue.h"

#include <stdatomic.h>

enum { MAX_BATCH = 256 };

typedef struct {
    void **items;
    size_t count, capacity;
} allocation_list;

/* The memory behind a matrix_input. */
typedef struct {
    float *floats;
    term_run *runs[TERM_FORMS];
    short_block *shorts;
} input_memory;

/* What one thread keeps to itself. */
typedef struct {
    alignas(LINE_BYTES) float *results; /* of MAX_BANDS bands */
    input_memory input;                 /* of one token */
    uint64_t prepared;                  /* the projection that it was last filled for */
} thread_scratch;

typedef struct {
    backend base;
    backend_config config;
    const cpu_kernels *kernels;
    work_queue queue; /* operations only add to it; it runs when a result is needed */
    atomic_bool failed;
    qerror failure;
    allocation_list allocations;

    token_batch batch;
    float *angles;   /* for each position of the batch and each table, the cosines and then the sines of RoPE */
    float *slopes;   /* of ALiBi, for each head */
    uint8_t **pages; /* each holds PAGE_POSITIONS positions of every cache and head */
    size_t page_count, page_capacity;
    float *partials; /* of attention that threads share by slices */
    size_t partial_capacity;
    atomic_uint *slices_done; /* for each run of rows that is shared so */

    input_memory input;
    arena groups; /* the jobs of the groups in the queue */
    thread_scratch *scratch;
    uint64_t projections; /* so far */
    rounded_table table;  /* the last one met */
} cpu_backend;

/* One line more than a row needs: rows a power of two apart would compete for the same places in the cache. */
static inline size_t input_stride(size_t columns) {
    return ROUND_UP(columns, BLOCK_COLUMNS) + LINE_BYTES / sizeof(float);
}

/* With this many tasks for each thread, none waits long for the last. */
static inline size_t wanted_tasks(const cpu_backend *self) {
    return self->queue.threads * (size_t)8;
}

/* Checks some panels of a matrix and its prefix, unless they have passed before. Kernels may go on to read damaged
 * bytes: any bytes are safe for them, and finish() then fails. */
void cpu_check_panels(cpu_backend *self, const qtensor *matrix, uint32_t slice, row_range panels);

static inline float *cpu_angles(const cpu_backend *self, size_t token, uint32_t rope) {
    return self->angles + (token * MAX_ROPES + rope) * 2 * self->config.shape->rope_pairs;
}

void cpu_embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out);
void cpu_normalize(backend *base, norm_vectors norm, const float *in, float *out, uint32_t count);
void cpu_blend(backend *base, const row_blend *how, const float *in, float *out);

void cpu_project(backend *base, const projection *what, const float *in, float *out, uint32_t count);
void cpu_project_group(backend *base, const projection_call *calls, size_t count);
void cpu_attend(backend *base, const attention_form *form, uint32_t first_cache, float *qkv, float *out);

void cpu_grow_cache(cpu_backend *self, size_t positions);
cached_head cpu_cached_head(const cpu_backend *self, size_t cache, size_t kv_head);
void cpu_copy_cache(backend *base, uint32_t to, uint32_t from, uint32_t positions);
