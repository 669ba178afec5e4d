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

/* The kernel must call await_predecessor(). */
template <typename Job>
static cudaError_t launch(const cuda_queue *queue, void (*kernel)(Job), launch_shape shape, const Job &job) {
    constexpr uint32_t SHARED_BYTES_UNASKED = 48 << 10;
    if (shape.shared_bytes > SHARED_BYTES_UNASKED) {
        cudaError_t status =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)queue->shared_bytes);
        if (status != cudaSuccess) return status;
    }
    /* Kernels can share a multiprocessor only if the first has left room in its division of shared memory and L1. */
    cudaLaunchAttribute overlap[2] = {};
    overlap[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap[0].val.programmaticStreamSerializationAllowed = 1;
    overlap[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    overlap[1].val.sharedMemCarveout = 100;
    cudaLaunchConfig_t config = {};
    config.attrs = overlap;
    config.numAttrs = queue->overlaps ? COUNT_OF(overlap) : 0;
    config.gridDim = shape.blocks;
    config.blockDim = dim3(shape.warps * LANES);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = queue->stream;
    return cudaLaunchKernelEx(&config, kernel, job);
}

/* How a kernel starts if it has nothing to fetch ahead. */
DEVICE void take_turn() {
    admit_successor();
    await_predecessor();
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

DEVICE float soft_cap(float limit, float x) {
    return limit * tanhf(x / limit);
}

/* These two work over each aligned run of WIDTH lanes. */
template <int WIDTH = LANES> DEVICE float warp_sum(float value) {
    for (int distance = WIDTH / 2; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int WIDTH = LANES> DEVICE float warp_max(float value) {
    for (int distance = WIDTH / 2; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Of equal scores, the lower index comes first. */
struct ranked {
    float score;
    uint32_t index;

    DEVICE bool precedes(ranked other) const {
        return score > other.score || (score == other.score && index < other.index);
    }
};

DEVICE ranked warp_best(ranked best) {
    for (int distance = LANES / 2; distance; distance /= 2) {
        ranked other = {__shfl_xor_sync(ALL_LANES, best.score, distance),
                        __shfl_xor_sync(ALL_LANES, best.index, distance)};
        if (other.precedes(best)) best = other;
    }
    return best;
}
