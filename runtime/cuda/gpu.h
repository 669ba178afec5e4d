/* The device: finding it, its one stream, its memory, and its statuses as errors. */
#pragma once

#include "runtime/cuda/kernels.h"

/* A zeroed one is closed. */
typedef struct {
    cuda_queue queue;
    char name[128];
    uint64_t held_bytes, peak_bytes;
    uint64_t releases; /* so far */
} gpu;

/* A zeroed one is empty. */
typedef struct {
    void *data;
    size_t bytes;
} gpu_buffer;

/* True for cudaSuccess. `doing` follows "while", as in "copying the weights". */
bool cuda_ok(cudaError_t status, const char *doing, qerror *err);

/* Takes the first device that CUDA shows. */
bool gpu_open(gpu *device, qerror *err);
void gpu_close(gpu *device);

/* Makes `memory` at least `bytes` long; if it has to grow, its contents are lost. `purpose` words the error. */
bool gpu_reserve(gpu *device, gpu_buffer *memory, size_t bytes, const char *purpose, qerror *err);

/* Waits for the work that may still use the memory. */
void gpu_release(gpu *device, gpu_buffer *memory);

/* Queues a copy. Ordinary host memory is free for other use once this returns. */
bool gpu_copy(const gpu *device, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, qerror *err);
