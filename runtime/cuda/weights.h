/* A file's tensors in device memory: one allocation, laid out as the file is. */
#pragma once

#include "runtime/cuda/gpu.h"

typedef struct {
    const qfile *file;
    gpu_buffer memory;
    uint64_t file_offset; /* of its first byte */
} gpu_weights;

/* Checks and copies a range of the file, and returns when it has arrived. The caller releases `memory`,
 * on failure too. */
bool weights_upload(gpu_weights *weights, gpu *device, const qfile *file, byte_range range, qerror *err);

device_matrix weights_matrix(const gpu_weights *weights, const qtensor *tensor, uint32_t slice);
