/* A block's threads as fibers. A lane runs until it must meet its warp, and a warp until it must meet the block, so
 * each gets as far ahead of the others as the kernel's barriers allow. With both orders tried, a missing barrier shows
 * as a wrong result: shared memory starts as NaNs, and so does the target of a copy until it is awaited. */
#include "tests/cuda/standin/fiber.h"
#include "tests/cuda/standin/internal.h"
#include "tests/cuda/standin/overlap.h"

#include "runtime/cuda/ptx.cuh"

#include <map>
#include <stdlib.h>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {
namespace {

constexpr uint32_t LANES = 32, MAX_THREADS = 1024, NAMED_BARRIERS = 16;
constexpr size_t COPY_BYTES = 16;
constexpr int NAN_BYTE = 0xff;

enum class stop { FINISHED, BLOCK_BARRIER, WAITING, WARP_BARRIER, SHUFFLE, MMA_BF16, MMA_F16 };

struct pending_copy {
    void *to;
    const void *from;
    size_t bytes, group;
};

/* Of one barrier. */
struct delivery {
    std::vector<pending_copy> copies;
    uint32_t completed; /* earlier ones */
    bool closed;
};

struct thread {
    fiber body;
    stop reason;
    int line;
    float sums[4];
    uint32_t a[4], b[2];
    uint64_t given, taken; /* in a shuffle */
    uint32_t source;
    std::vector<pending_copy> copies;
    size_t committed_groups;
};

thread threads[MAX_THREADS];
thread *current;
const kernel_call *current_call;
uint8_t *shared;
size_t shared_bytes;
std::map<const uint64_t *, delivery> deliveries;
uint32_t reports[NAMED_BARRIERS]; /* threads that have reported at each */
bool awaited_predecessor, progressed;

void stop_at(stop reason, int line) {
    current->reason = reason;
    current->line = line;
    fiber::yield();
}

void thread_body() {
    for (;;) {
        current->committed_groups = 0;
        current_call->invoke(*current_call);
        if (!current->copies.empty()) fault("a thread ended with copies in flight");
        stop_at(stop::FINISHED, 0);
    }
}

uint32_t in_order(uint32_t i, uint32_t count) {
    return standin_settings.reversed ? count - 1 - i : i;
}

bool stopped_together(const thread &one, const thread &other) {
    return one.reason == other.reason && one.line == other.line;
}

void exchange(thread *warp) {
    for (uint32_t lane = 0; lane < LANES; lane++)
        warp[lane].taken = warp[warp[lane].source % LANES].given;
}

/* Tensor cores cut their sums off where an adder would round them. */
float truncated(double value) {
    constexpr uint64_t BITS_BEYOND_FLOAT = (1 << 29) - 1;
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= ~BITS_BEYOND_FLOAT;
    memcpy(&value, &bits, sizeof bits);
    return (float)value;
}

/* The layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type". */
void mma(thread *warp) {
    double a[16][16], b[16][8], products[16][8] = {};
    auto element = [&](const uint32_t *words, uint32_t i) {
        auto bits = (uint16_t)(words[i / 2] >> i % 2 * 16);
        return warp->reason == stop::MMA_F16 ? float_of_f16(bits) : float_of_bf16(bits);
    };
    for (uint32_t lane = 0; lane < LANES; lane++) {
        uint32_t group = lane >> 2, member = lane % 4;
        for (uint32_t i = 0; i < 8; i++)
            a[i % 4 < 2 ? group : group + 8][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(warp[lane].a, i);
        for (uint32_t i = 0; i < 4; i++)
            b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(warp[lane].b, i);
    }
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
#pragma omp simd
            for (int n = 0; n < 8; n++)
                products[m][n] += a[m][k] * b[k][n];
    for (uint32_t lane = 0; lane < LANES; lane++) {
        uint32_t group = lane >> 2, member = lane % 4;
        for (uint32_t i = 0; i < 4; i++)
            warp[lane].sums[i] =
                truncated(warp[lane].sums[i] + products[i < 2 ? group : group + 8][member * 2 + (i & 1)]);
    }
}

/* Until the warp has finished or waits for other warps. */
void run_warp(uint32_t first_thread) {
    thread *warp = threads + first_thread;
    do {
        for (uint32_t i = 0; i < LANES; i++) {
            threadIdx.x = first_thread + in_order(i, LANES);
            current = &threads[threadIdx.x];
            if (!current->body.started()) current->body.start(thread_body);
            current->body.resume();
        }
        for (uint32_t lane = 1; lane < LANES; lane++)
            if (!stopped_together(warp[lane], warp[0])) fault("the lanes of a warp do not all reach the same exchange");
        if (warp->reason == stop::SHUFFLE) exchange(warp);
        if (warp->reason == stop::MMA_BF16 || warp->reason == stop::MMA_F16) mma(warp);
        progressed |= warp->reason != stop::WAITING;
    } while (warp->reason > stop::WAITING);
}

/* Until all have finished or wait for the block. */
void run_warps(uint32_t warps) {
    bool waiting = true;
    for (bool first_round = true; waiting; first_round = false) {
        waiting = progressed = false;
        for (uint32_t i = 0; i < warps; i++) {
            uint32_t first_thread = in_order(i, warps) * LANES;
            if (first_round || threads[first_thread].reason == stop::WAITING) run_warp(first_thread);
            waiting |= threads[first_thread].reason == stop::WAITING;
        }
        if (!progressed) fault("warps wait for something that will never happen");
    }
}

void run_block() {
    uint32_t warps = blockDim.x / LANES;
    if (shared) memset(shared, NAN_BYTE, shared_bytes);
    do {
        run_warps(warps);
        for (uint32_t warp = 1; warp < warps; warp++)
            if (!stopped_together(threads[warp * LANES], threads[0]))
                fault("the warps of a block do not all reach the same barrier");
    } while (threads[0].reason != stop::FINISHED);
    for (const auto &[barrier, last] : deliveries)
        if (!last.copies.empty()) fault("a block ended with a delivery in flight");
    deliveries.clear();
    for (uint32_t reported : reports)
        if (reported) fault("a block ended with a report that nobody had waited for");
}

void stop_at_mma(stop kind, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line) {
    memcpy(current->sums, sums, sizeof sums);
    memcpy(current->a, a, sizeof a);
    current->b[0] = b0;
    current->b[1] = b1;
    stop_at(kind, line);
    memcpy(sums, current->sums, sizeof sums);
}

void check_source(const void *from, size_t bytes, size_t alignment) {
    if (!bytes || ((uintptr_t)from | bytes) % alignment) fault("an asynchronous copy is misaligned");
    if (!is_device_range(from, bytes)) fault("an asynchronous copy reads outside device memory");
}

pending_copy start_copy(void *to, const void *from, size_t bytes, size_t alignment) {
    check_source(from, bytes, alignment);
    if ((uintptr_t)to % alignment) fault("an asynchronous copy is misaligned");
    if (to < shared || (uintptr_t)to + bytes > (uintptr_t)shared + shared_bytes)
        fault("an asynchronous copy writes outside shared memory");
    memset(to, NAN_BYTE, bytes);
    return {to, from, bytes, current->committed_groups};
}

delivery &delivery_at(const uint64_t *barrier) {
    if (!deliveries.contains(barrier)) fault("a barrier was not prepared");
    return deliveries[barrier];
}

bool is_first_lane() {
    return threadIdx.x % LANES == 0;
}

} // namespace

void run_grid(const cudaLaunchConfig_t &config, const kernel_call &call) {
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    if (blockDim.x % LANES || blockDim.y != 1 || blockDim.z != 1) fault("only rows of whole warps are implemented");
    current_call = &call;
    awaited_predecessor = false;
    shared_bytes = config.dynamicSmemBytes;
    shared = shared_bytes ? static_cast<uint8_t *>(malloc(shared_bytes)) : nullptr;
    for (uint32_t z = 0; z < gridDim.z; z++) {
        for (uint32_t y = 0; y < gridDim.y; y++) {
            for (uint32_t x = 0; x < gridDim.x; x++) {
                blockIdx = dim3(in_order(x, gridDim.x), in_order(y, gridDim.y), in_order(z, gridDim.z));
                overlap::hide_writes();
                run_block();
                overlap::show_writes();
            }
        }
    }
    free(shared);
    if (!awaited_predecessor) fault("a kernel did not wait for the one before it");
}

uint64_t read_lane(uint32_t lanes, uint64_t given, uint32_t source, int line) {
    if (lanes != UINT32_MAX) fault("only shuffles of whole warps are implemented");
    current->given = given;
    current->source = source;
    stop_at(stop::SHUFFLE, line);
    return current->taken;
}

} // namespace standin

using namespace standin;

uint8_t *shared_memory() {
    return shared;
}

void __syncthreads(int line) {
    stop_at(stop::BLOCK_BARRIER, line);
}

void __syncwarp(int line) {
    stop_at(stop::WARP_BARRIER, line);
}

void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line) {
    stop_at_mma(stop::MMA_BF16, sums, a, b0, b1, line);
}

void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line) {
    stop_at_mma(stop::MMA_F16, sums, a, b0, b1, line);
}

void copy_async(void *to, const void *from) {
    current->copies.push_back(start_copy(to, from, COPY_BYTES, COPY_BYTES));
}

void copy_word_async(void *to, const void *from) {
    current->copies.push_back(start_copy(to, from, sizeof(uint32_t), sizeof(uint32_t)));
}

void commit_copies() {
    current->committed_groups++;
}

void await_copy_groups(size_t pending) {
    std::vector<pending_copy> &copies = current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending < current->committed_groups; ++copy)
        memcpy(copy->to, copy->from, copy->bytes);
    copies.erase(copies.begin(), copy);
}

void prepare_deliveries(uint64_t *barriers, uint32_t count, int line) {
    for (uint32_t i = 0; i < count; i++) {
        barriers[i] = 0;
        deliveries[barriers + i] = {};
    }
    stop_at(stop::WARP_BARRIER, line);
}

void deliver_bytes(uint64_t *barrier, uint8_t *to, const uint8_t *from, uint32_t bytes) {
    if (!is_first_lane()) return;
    if (delivery_at(barrier).closed) fault("a delivery started before anybody had waited for the last");
    delivery_at(barrier).copies.push_back(start_copy(to, from, bytes, COPY_BYTES));
}

void close_delivery(uint64_t *barrier) {
    if (is_first_lane()) delivery_at(barrier).closed = progressed = true;
}

/* The first thread to wait makes the bytes arrive. */
void await_delivery(uint64_t *barrier, uint32_t parity) {
    delivery &awaited = delivery_at(barrier);
    while (awaited.completed % 2 == parity && !awaited.closed)
        stop_at(stop::WAITING, __LINE__);
    if (awaited.completed % 2 != parity) return;
    for (const pending_copy &copy : awaited.copies)
        memcpy(copy.to, copy.from, copy.bytes);
    awaited = {{}, awaited.completed + 1, false};
}

void report_at(uint32_t barrier, uint32_t warps) {
    stop_at(stop::WARP_BARRIER, __LINE__);
    if (++reports[barrier] > (warps - 1) * LANES) fault("a warp reported twice at one barrier");
}

/* Only for one waiting warp. */
void await_reports(uint32_t barrier, uint32_t warps) {
    while (reports[barrier] < (warps - 1) * LANES)
        stop_at(stop::WAITING, __LINE__);
    stop_at(stop::WARP_BARRIER, __LINE__);
    reports[barrier] = 0;
}

void prefetch_bytes(const uint8_t *from, uint32_t bytes) {
    check_source(from, bytes, COPY_BYTES);
}

void await_predecessor() {
    awaited_predecessor = true;
    overlap::show_writes();
}
