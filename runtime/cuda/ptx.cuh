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

static __device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

static __device__ __forceinline__ uint8_t *shared_at(uint32_t address) {
    return static_cast<uint8_t *>(__cvta_shared_to_generic(address));
}

/* Keeps a value in a register, which the compiler would otherwise work out again from slow special registers. */
static __device__ __forceinline__ uint32_t kept(uint32_t value) {
    return __shfl_sync(0xffffffff, value, threadIdx.x % 32);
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

/* The same for f16, subnormal ones included. */
static __device__ __forceinline__ void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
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
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

/* The same for one word. */
static __device__ __forceinline__ void copy_word_async(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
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

/* A delivery brings runs of bytes to shared memory, and any thread of the block can wait for it. Its barrier is eight
 * bytes there. One whole warp prepares it, which a __syncthreads() publishes, and then starts and closes each delivery.
 * Hopper has an engine for this; on earlier chips the warp's lanes copy. */
static __device__ __forceinline__ void prepare_deliveries(uint64_t *barriers, uint32_t count) {
    if (threadIdx.x % 32 < count) {
        uint32_t barrier = shared_address(barriers + threadIdx.x % 32);
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(barrier) : "memory");
#else
        asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(barrier) : "memory");
#endif
    }
    __syncwarp();
}

/* Both addresses and the size are multiples of 16. The bytes are not worth keeping in the L2 cache. */
static __device__ __forceinline__ void deliver_bytes(uint64_t *barrier, uint8_t *to, const uint8_t *from,
                                                     uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
                     "mbarrier.expect_tx.shared.b64 [%3], %2;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], policy; }"
                     :
                     : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes),
                       "r"(shared_address(barrier))
                     : "memory");
#else
    for (uint32_t at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16)
        copy_async(to + at, from + at);
#endif
}

static __device__ __forceinline__ void close_delivery(uint64_t *barrier) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
#else
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
#define BARRIER_TEST "mbarrier.try_wait"
#else
#define BARRIER_TEST "mbarrier.test_wait"
#endif

/* `parity` is that of the number of the barrier's earlier deliveries. */
static __device__ __forceinline__ void await_delivery(uint64_t *barrier, uint32_t parity) {
    for (uint32_t done = 0; !done;)
        asm volatile("{ .reg .pred p; " BARRIER_TEST ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(shared_address(barrier)), "r"(parity)
                     : "memory");
}

/* Barriers from 1 to 15 for some whole warps, of which those that only report do not wait. `warps` counts them all. */
static __device__ __forceinline__ void report_at(uint32_t barrier, uint32_t warps) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

static __device__ __forceinline__ void await_reports(uint32_t barrier, uint32_t warps) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

/* A hint, by a whole warp, to bring bytes to the L2 cache. They are aligned as a delivery's. */
static __device__ __forceinline__ void prefetch_bytes(const uint8_t *from, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)), "r"(bytes));
#endif
}

/* From sm_90 on, a kernel starts once every block of the one before it has called admit_successor() or ended. Until it
 * has called await_predecessor() it may read only what no kernel of the same batch writes, and write nothing. */
static __device__ __forceinline__ void admit_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

static __device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
