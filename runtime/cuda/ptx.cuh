/* All inline PTX, and whatever else a host compiler cannot express. The stand-in replaces this one header.
 * A "pair" is two 16-bit floats in a word, the first in its low half. */
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

/* The block's dynamic shared memory. No kernel declares any other. */
static __device__ __forceinline__ uint8_t *shared_memory() {
    extern __shared__ __align__(16) uint8_t bytes[];
    return bytes;
}

/* sums += a * b, for a 16 x 16 and a 16 x 8 matrix of bf16 spread over the warp. For g = lane / 4 and t = lane % 4:
 *   a[0], a[1]   rows g and g + 8, at k = 2t and 2t + 1;   a[2], a[3]   the same at k + 8
 *   b0           column g, at k = 2t and 2t + 1;           b1           the same at k + 8
 *   sums[0..1]   row g, columns 2t and 2t + 1;             sums[2..3]   the same of row g + 8 */
static __device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

static __device__ __forceinline__ uint32_t bf16_pair(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

/* a * b + c, for both halves. */
static __device__ __forceinline__ uint32_t bf16_pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

static __device__ __forceinline__ uint32_t f16_pair(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

static __device__ __forceinline__ float2 floats_of_f16_pair(uint32_t pair) {
    float2 values;
    asm("{ .reg .f16 first, second; mov.b32 {first, second}, %2; cvt.f32.f16 %0, first; cvt.f32.f16 %1, second; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

/* Starts to copy 16 aligned bytes from device memory to shared memory, past the L1 cache. */
static __device__ __forceinline__ void copy_async(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"((uint32_t)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

/* Closes a group, which may be empty, of the copies that this thread has started. */
static __device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the newest PENDING. Other threads see the bytes after a barrier. */
template <int PENDING> static __device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}
