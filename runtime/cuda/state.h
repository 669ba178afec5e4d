/* What the files of the CUDA back end's operations share. */
#pragma once

#include "runtime/cuda/blas.h"
#include "runtime/cuda/replay.h"
#include "runtime/cuda/weights.h"

/* The addresses of a layer's experts, on the device. */
typedef struct {
    const expert_mixture *mixture;
    gpu_buffer matrices; /* those of the first halves, and then of the second; empty if the experts differ in form */
} expert_table;

typedef struct {
    backend base;
    backend_config config;
    gpu device;
    gpu_weights weights;
    gpu_buffer batch, ropes, slopes, counters;
    gpu_buffer conditioned, narrowed, partials, shares, choices, lists, adjusted; /* scratch */
    gpu_buffer *caches;
    gpu_buffer *allocations;
    size_t allocation_count, allocation_capacity;
    expert_table *tables;
    size_t table_count, table_capacity;
    int32_t *picked; /* MAX_BATCH tokens in pinned memory */
    blas_route *blas;
    bool blas_tried;
    replay_shelf shelf;
    uint32_t tokens, position, sequences; /* of the batch */
    bool is_decoding;                     /* likewise */
    bool failed;                          /* after which operations do nothing */
    qerror error;
} cuda_backend;

static inline cuda_backend *cuda_of(backend *self) {
    return (cuda_backend *)self;
}

/* Ends a step, which has filled `error` unless it went well. Returns whether all has gone well so far. */
static inline bool cuda_record(cuda_backend *cuda, bool ok) {
    cuda->failed |= !ok;
    cuda->base.device_bytes = cuda->device.peak_bytes;
    return !cuda->failed;
}

static inline bool cuda_check(cuda_backend *cuda, cudaError_t status, const char *doing) {
    return !cuda->failed && cuda_record(cuda, cuda_ok(status, doing, &cuda->error));
}

static inline bool cuda_reserve(cuda_backend *cuda, gpu_buffer *memory, size_t bytes, const char *purpose) {
    return !cuda->failed && cuda_record(cuda, gpu_reserve(&cuda->device, memory, bytes, purpose, &cuda->error));
}

static inline bool cuda_copy(cuda_backend *cuda, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return !cuda->failed && cuda_record(cuda, gpu_copy(&cuda->device, to, from, bytes, kind, &cuda->error));
}

/* project.c */
projection_input cuda_describe_rows(const decoder_shape *shape, norm_vectors norm, const float *rows, uint32_t tokens,
                                    uint32_t columns);
projection_job cuda_describe_projection(const cuda_backend *cuda, const projection_call *call);
/* If the job's input must first pass launch_condition(), describes that, and points the job at its result. Returns
 * false if it need not, and after a failure. */
bool cuda_plan_condition(cuda_backend *cuda, projection_job *job, condition_job *condition);
void cuda_project(backend *self, const projection *what, const float *in, float *out, uint32_t count);

/* experts.c */
void cuda_blend(backend *self, const row_blend *how, const float *in, float *out);
bool cuda_can_mix(backend *self, const expert_mixture *mixture, uint32_t rows);
void cuda_mix(backend *self, const mixture_call *call);

/* attend.c */
void cuda_attend(backend *self, const attention_form *form, uint32_t first_cache, float *qkv, float *out);
void cuda_copy_cache(backend *self, uint32_t to, uint32_t from, uint32_t positions);
