/* Found in place of runtime/cuda/ptx.cuh, which says what each function does. */
#pragma once

#include <cuda_runtime.h>

uint8_t *shared_memory();

inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)(static_cast<const uint8_t *>(pointer) - shared_memory());
}

inline uint8_t *shared_at(uint32_t address) {
    return shared_memory() + address;
}

inline uint32_t kept(uint32_t value) {
    return value;
}

void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE());
void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE());

inline uint32_t bf16_pair(float first, float second) {
    auto narrow = [](float value) -> uint32_t { return value != value ? 0x7fff : bf16_of_float(value); };
    return narrow(first) | narrow(second) << 16;
}

inline uint32_t bf16_pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [=](int shift) {
        return float_of_bf16((uint16_t)(a >> shift)) * float_of_bf16((uint16_t)(b >> shift)) +
               float_of_bf16((uint16_t)(c >> shift));
    };
    return bf16_pair(half(0), half(16));
}

inline uint32_t f16_pair(float first, float second) {
    return f16_of_float(first) | (uint32_t)f16_of_float(second) << 16;
}

inline float2 floats_of_f16_pair(uint32_t pair) {
    return {float_of_f16((uint16_t)pair), float_of_f16((uint16_t)(pair >> 16))};
}

void copy_async(void *to, const void *from);
void copy_word_async(void *to, const void *from);
void commit_copies();
void await_copy_groups(size_t pending);

template <int PENDING> void await_copies() {
    await_copy_groups(PENDING);
}

void prepare_deliveries(uint64_t *barriers, uint32_t count, int line = __builtin_LINE());
void deliver_bytes(uint64_t *barrier, uint8_t *to, const uint8_t *from, uint32_t bytes);
void close_delivery(uint64_t *barrier);
void await_delivery(uint64_t *barrier, uint32_t parity);
void report_at(uint32_t barrier, uint32_t warps);
void await_reports(uint32_t barrier, uint32_t warps);
void prefetch_bytes(const uint8_t *from, uint32_t bytes);

inline void admit_successor() {
}

void await_predecessor();
