/* CUDA C++ for a host compiler: the keywords, types and intrinsics that the kernels use, and the launch. */
#pragma once

#include "common/half.h"
#include "tests/cuda/standin/machine.h"

#include <cuda_runtime_api.h>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

/* Aligned as on the device, so that the sanitizer reports what would be a misaligned address there. */
struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

struct dim3 {
    uint32_t x, y, z;
    constexpr dim3(uint32_t width = 1, uint32_t height = 1, uint32_t depth = 1) : x(width), y(height), z(depth) {
    }
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

/* Threads that meet must come from the same line. */
void __syncthreads(int line = __builtin_LINE());
void __syncwarp(int line = __builtin_LINE());

namespace standin {
uint64_t read_lane(uint32_t lanes, uint64_t given, uint32_t source, int line);

template <typename T> T shuffle(uint32_t lanes, T value, uint32_t source, int line) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = read_lane(lanes, bits, source, line);
    memcpy(&value, &bits, sizeof value);
    return value;
}
} // namespace standin

template <typename T> T __shfl_xor_sync(uint32_t lanes, T value, int distance, int line = __builtin_LINE()) {
    return standin::shuffle(lanes, value, threadIdx.x ^ (uint32_t)distance, line);
}

template <typename T> T __shfl_sync(uint32_t lanes, T value, int source, int width = 32, int line = __builtin_LINE()) {
    return standin::shuffle(lanes, value, (threadIdx.x & -(uint32_t)width) + (uint32_t)(source % width), line);
}

/* Only one thread runs at a time. */
inline void __threadfence() {
}

template <typename T> T atomicAdd(T *to, T value) {
    return std::exchange(*to, *to + value);
}

inline uint32_t atomicInc(uint32_t *counter, uint32_t last) {
    return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (a >> shift & 0xff) * (b >> shift & 0xff);
    return sum;
}

inline uint32_t __dp2a_lo(uint32_t halves, uint32_t bytes, uint32_t sum) {
    return sum + (halves & 0xffff) * (bytes & 0xff) + (halves >> 16) * (bytes >> 8 & 0xff);
}

inline uint32_t __dp2a_hi(uint32_t halves, uint32_t bytes, uint32_t sum) {
    return __dp2a_lo(halves, bytes >> 16, sum);
}

inline uint32_t min(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

inline float __uint_as_float(uint32_t bits) {
    return float_of_bits(bits);
}

inline uint32_t __float_as_uint(float value) {
    return bits_of_float(value);
}

/* The stand-in is compiled without contraction. */
inline float __fadd_rn(float a, float b) {
    return a + b;
}

inline float __fmul_rn(float a, float b) {
    return a * b;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    auto pick = [=](int i) { return (uint32_t)(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

enum cudaLaunchAttributeID {
    cudaLaunchAttributeProgrammaticStreamSerialization,
    cudaLaunchAttributePreferredSharedMemoryCarveout
};

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed;
        unsigned sharedMemCarveout;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaFuncAttributes {
    int ptxVersion;
};

namespace standin {

struct kernel_call {
    void (*kernel)();
    void (*invoke)(const kernel_call &call); /* runs one thread */
    const void *argument;
    const void *without_padding; /* a copy to search for pointers: padding may hold half of an old one */
    size_t argument_bytes;
};

cudaError_t allow_shared_bytes(void (*kernel)(), int bytes);
cudaError_t launch(const cudaLaunchConfig_t &config, const kernel_call &call);

} // namespace standin

template <typename Job> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, void (*)(Job)) {
    attributes->ptxVersion = 10 * standin_settings.major;
    return cudaSuccess;
}

template <typename Job> cudaError_t cudaFuncSetAttribute(void (*kernel)(Job), cudaFuncAttribute, int bytes) {
    return standin::allow_shared_bytes(reinterpret_cast<void (*)()>(kernel), bytes);
}

template <typename Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Job), const Job &job) {
    auto invoke = [](const standin::kernel_call &call) {
        reinterpret_cast<void (*)(Job)>(call.kernel)(*static_cast<const Job *>(call.argument));
    };
    Job copy = job;
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&copy); /* GCC can clear a byte of a member too, so the kernel gets the original */
#endif
    return standin::launch(*config, {reinterpret_cast<void (*)()>(kernel), invoke, &job, &copy, sizeof copy});
}
