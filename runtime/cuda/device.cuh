/* What every kernel file needs: the one way to launch, and small sums. */
#pragma once

#include "runtime/cuda/kernels.h"
#include "runtime/cuda/ptx.cuh"

#include <math.h>

#define DEVICE __device__ __forceinline__

/* Every kernel takes one structure, which stays in constant memory even where it is indexed. */
#define KERNEL_ARGUMENT(type) const __grid_constant__ type

constexpr uint32_t LANES = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;
constexpr uint32_t COPY_BYTES = 16; /* of one copy_async() */

struct launch_shape {
    dim3 blocks;
    uint32_t warps;
    uint32_t shared_bytes;
};

template <typename Job>
static cudaError_t launch(const cuda_queue *queue, void (*kernel)(Job), launch_shape shape, const Job &job) {
    constexpr uint32_t SHARED_BYTES_UNASKED = 48 << 10;
    if (shape.shared_bytes > SHARED_BYTES_UNASKED) {
        cudaError_t status =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)queue->shared_bytes);
        if (status != cudaSuccess) return status;
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.blocks;
    config.blockDim = dim3(shape.warps * LANES);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = queue->stream;
    return cudaLaunchKernelEx(&config, kernel, job);
}

DEVICE uint32_t lane_index() {
    return threadIdx.x % LANES;
}

DEVICE uint32_t warp_index() {
    return threadIdx.x / LANES;
}

DEVICE uint32_t warp_count() {
    return blockDim.x / LANES;
}

/* `bytes` must be aligned to the type. */
template <typename T> DEVICE T load(const void *bytes) {
    return *static_cast<const T *>(bytes);
}

template <typename T> DEVICE void store(void *bytes, T value) {
    *static_cast<T *>(bytes) = value;
}

DEVICE float dot_quads(float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE float soft_cap(float limit, float x) {
    return limit * tanhf(x / limit);
}

DEVICE float warp_sum(float value) {
    for (int distance = LANES / 2; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

/* Over each aligned run of WIDTH lanes. */
template <int WIDTH = LANES> DEVICE float warp_max(float value) {
    for (int distance = WIDTH / 2; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}
