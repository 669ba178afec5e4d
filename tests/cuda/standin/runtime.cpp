/* CUDA's runtime calls. Device memory is host memory that is poisoned while no kernel or copy is using it. Work is
 * done at once, except that a copy from pinned memory happens as late as it could on a GPU. */
#include "tests/cuda/standin/internal.h"
#include "tests/cuda/standin/overlap.h"

#include <map>
#include <mutex>
#include <set>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

/* Null in a program without AddressSanitizer. */
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void *start, size_t bytes);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *start, size_t bytes);

struct CUgraph_st {
    struct node {
        cudaLaunchConfig_t config;
        standin::kernel_call call;
        std::vector<char> argument, without_padding;
    };
    std::vector<node> nodes;
};

struct CUstream_st {
    struct copy {
        void *to;
        const void *from;
        size_t bytes;
    };
    std::vector<copy> copies;
    CUgraph_st *capture = nullptr;
};

static constexpr standin_machine USUAL_MACHINE = {
    CUDART_VERSION, 1, 8, 6, 4, 99 << 10, (size_t)8 << 30, true, false, 0,
};

standin_machine standin_settings = USUAL_MACHINE;
standin_record standin_seen;

void standin_reset() {
    standin_settings = USUAL_MACHINE;
    standin_seen = {false, 0, 0, 0, 0, standin_seen.resources};
}

namespace standin {
namespace {

constexpr size_t ALLOCATION_ALIGNMENT = 256, SHARED_BYTES_UNASKED = 48 << 10, MAX_ARGUMENT_BYTES = 4096,
                 RESERVED_SHARED_BYTES = 1024;
constexpr uint32_t MAX_BLOCK_THREADS = 1024, MAX_GRID_HEIGHT = 65535;

using allocations = std::map<const void *, size_t>;
using lock = std::lock_guard<std::mutex>;

std::mutex one_call_at_a_time;
allocations device_memory, pinned_memory, opened_memory;
std::set<cudaStream_t> streams;
std::map<void (*)(), size_t> shared_allowances;

const allocations::value_type *holder_of(const allocations &among, const void *start, size_t bytes) {
    auto found = among.upper_bound(start);
    if (found == among.begin()) return nullptr;
    --found;
    return (uintptr_t)start + bytes <= (uintptr_t)found->first + found->second ? &*found : nullptr;
}

void poison(const void *start, size_t bytes) {
    if (__asan_poison_memory_region) __asan_poison_memory_region(start, bytes);
}

size_t free_device_bytes() {
    size_t left = standin_settings.memory_bytes;
    for (const auto &allocation : device_memory)
        left -= allocation.second;
    return left;
}

void refuse_during_capture() {
    for (cudaStream_t stream : streams)
        if (stream->capture) fault("something other than a launch was asked for during a capture");
}

/* New memory holds NaNs, so that a result which depends on it is seen to be wrong. */
cudaError_t allocate(allocations &among, void **memory, size_t bytes) {
    refuse_during_capture();
    if (!device_works()) return cudaErrorLaunchFailure;
    if (posix_memalign(memory, ALLOCATION_ALIGNMENT, bytes)) return cudaErrorMemoryAllocation;
    memset(*memory, 0xff, bytes);
    among[*memory] = bytes;
    standin_seen.resources++;
    return cudaSuccess;
}

cudaError_t release(allocations &among, void *memory) {
    if (!among.erase(memory)) fault("memory was freed twice, or by the wrong call");
    free(memory);
    standin_seen.resources--;
    return cudaSuccess;
}

void copy_now(const CUstream_st::copy &copy) {
    device_access access;
    access.open(copy.to, copy.bytes);
    access.open(copy.from, copy.bytes);
    memcpy(copy.to, copy.from, copy.bytes);
}

/* Heaps, stacks and mappings lie high; two 32-bit counts side by side do not reach there. */
bool looks_like_host_pointer(uintptr_t word) {
    uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    return word >> 46 && msync(reinterpret_cast<void *>(word - word % page_bytes), 1, MS_ASYNC) == 0;
}

/* A kernel may touch the allocations that its argument points into, and no others. */
void open_arguments(device_access &access, const kernel_call &call) {
    for (size_t at = 0; at + sizeof(void *) <= call.argument_bytes; at += sizeof(void *)) {
        void *word;
        memcpy(&word, static_cast<const char *>(call.without_padding) + at, sizeof word);
        if (!access.open(word, 1) && !holder_of(pinned_memory, word, 1) && looks_like_host_pointer((uintptr_t)word))
            fault("a kernel's argument holds a host pointer");
    }
}

void run_kernel(const cudaLaunchConfig_t &config, const kernel_call &call) {
    device_access access;
    open_arguments(access, call);
    if (config.numAttrs) overlap::start_kernel(opened_memory);
    run_grid(config, call);
    overlap::end_kernel();
    standin_seen.launches++;
}

std::vector<char> copy_of(const void *start, size_t bytes) {
    return {static_cast<const char *>(start), static_cast<const char *>(start) + bytes};
}

bool within_limits(const cudaLaunchConfig_t &config) {
    dim3 grid = config.gridDim;
    uint32_t threads = config.blockDim.x * config.blockDim.y * config.blockDim.z;
    return threads && threads <= MAX_BLOCK_THREADS && grid.x && grid.x <= INT32_MAX && grid.y &&
           grid.y <= MAX_GRID_HEIGHT && grid.z && grid.z <= MAX_GRID_HEIGHT;
}

} // namespace

void fault(const char *what) {
    fprintf(stderr, "CUDA stand-in: %s\n", what);
    abort();
}

bool device_works() {
    if (standin_settings.calls_to_crash > 0 && --standin_settings.calls_to_crash == 0) standin_seen.crashed = true;
    return !standin_seen.crashed;
}

bool drain(cudaStream_t stream) {
    if (!streams.count(stream)) return false;
    refuse_during_capture();
    overlap::settle();
    for (const CUstream_st::copy &copy : stream->copies)
        copy_now(copy);
    stream->copies.clear();
    return true;
}

bool is_device_range(const void *start, size_t bytes) {
    return holder_of(device_memory, start, bytes);
}

bool device_access::open(const void *start, size_t bytes) {
    const allocations::value_type *holder = holder_of(device_memory, start, bytes);
    if (holder && opened_memory.insert(*holder).second && __asan_unpoison_memory_region)
        __asan_unpoison_memory_region(holder->first, holder->second);
    return holder;
}

device_access::~device_access() {
    for (const auto &allocation : opened_memory)
        poison(allocation.first, allocation.second);
    opened_memory.clear();
}

cudaError_t allow_shared_bytes(void (*kernel)(), int bytes) {
    if (!device_works()) return cudaErrorLaunchFailure;
    if (bytes < 0 || (size_t)bytes > standin_settings.shared_bytes) return cudaErrorInvalidValue;
    shared_allowances[kernel] = (size_t)bytes;
    return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t &config, const kernel_call &call) {
    lock held(one_call_at_a_time);
    if (!device_works()) return cudaErrorLaunchFailure;
    if (!streams.count(config.stream)) return cudaErrorInvalidResourceHandle;
    if (config.numAttrs && standin_settings.major < 9) return cudaErrorInvalidValue;
    if (!within_limits(config)) return cudaErrorInvalidConfiguration;
    size_t allowance = shared_allowances.emplace(call.kernel, SHARED_BYTES_UNASKED).first->second;
    if (config.dynamicSmemBytes > allowance || call.argument_bytes > MAX_ARGUMENT_BYTES) return cudaErrorInvalidValue;
    if (CUgraph_st *graph = config.stream->capture) {
        graph->nodes.push_back({config, call, copy_of(call.argument, call.argument_bytes),
                                copy_of(call.without_padding, call.argument_bytes)});
        return cudaSuccess;
    }
    if (!config.stream->copies.empty()) drain(config.stream);
    run_kernel(config, call);
    return cudaSuccess;
}

} // namespace standin

using namespace standin;

const char *cudaGetErrorString(cudaError_t status) {
    static const char *const texts[] = {
        "no error",       "invalid argument", "out of memory",           "invalid launch configuration",
        "driver too old", "no device",        "invalid resource handle", "the device has crashed",
    };
    return texts[status];
}

cudaError_t cudaGetLastError() {
    return standin_seen.crashed ? cudaErrorLaunchFailure : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = standin_settings.driver_version;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (standin_settings.driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    *count = standin_settings.devices;
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    if (device < 0 || device >= standin_settings.devices) return cudaErrorInvalidValue;
    *properties = {"host stand-in (no GPU)",      standin_settings.major,
                   standin_settings.minor,        standin_settings.multiprocessors,
                   standin_settings.shared_bytes, standin_settings.shared_bytes + RESERVED_SHARED_BYTES,
                   RESERVED_SHARED_BYTES};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    lock held(one_call_at_a_time);
    if (!device_works()) return cudaErrorLaunchFailure;
    streams.insert(*stream = new CUstream_st);
    standin_seen.resources++;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    lock held(one_call_at_a_time);
    if (!drain(stream)) return cudaErrorInvalidResourceHandle;
    return device_works() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    lock held(one_call_at_a_time);
    if (!streams.erase(stream)) fault("a stream was destroyed twice");
    if (!stream->copies.empty()) fault("a stream was destroyed with copies that nobody has waited for");
    delete stream;
    standin_seen.resources--;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    if (!device_works()) return cudaErrorLaunchFailure;
    refuse_during_capture();
    stream->capture = new CUgraph_st;
    standin_seen.resources++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = std::exchange(stream->capture, nullptr);
    if (device_works()) return cudaSuccess;
    cudaGraphDestroy(std::exchange(*graph, nullptr));
    return cudaErrorLaunchFailure;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
    if (!device_works()) return cudaErrorLaunchFailure;
    *ready = new CUgraph_st(*graph);
    standin_seen.resources++;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
    if (!device_works()) return cudaErrorLaunchFailure;
    if (!drain(stream)) return cudaErrorInvalidResourceHandle;
    for (const CUgraph_st::node &node : ready->nodes)
        run_kernel(node.config, {node.call.kernel, node.call.invoke, node.argument.data(), node.without_padding.data(),
                                 node.argument.size()});
    standin_seen.replays++;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    standin_seen.resources--;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
    return cudaGraphDestroy(ready);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    lock held(one_call_at_a_time);
    *free_bytes = free_device_bytes();
    *total_bytes = standin_settings.memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    lock held(one_call_at_a_time);
    cudaError_t status =
        bytes > free_device_bytes() ? cudaErrorMemoryAllocation : allocate(device_memory, memory, bytes);
    if (status == cudaSuccess) poison(*memory, bytes);
    return status;
}

cudaError_t cudaFree(void *memory) {
    lock held(one_call_at_a_time);
    return release(device_memory, memory);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    lock held(one_call_at_a_time);
    return allocate(pinned_memory, memory, bytes);
}

cudaError_t cudaFreeHost(void *memory) {
    lock held(one_call_at_a_time);
    return release(pinned_memory, memory);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    lock held(one_call_at_a_time);
    if (!device_works()) return cudaErrorLaunchFailure;
    if (!streams.count(stream)) return cudaErrorInvalidResourceHandle;
    refuse_during_capture();
    auto lies = [&](const void *start, bool on_device) {
        return on_device ? is_device_range(start, bytes) : !is_device_range(start, 1);
    };
    if (!lies(to, kind != cudaMemcpyDeviceToHost) || !lies(from, kind != cudaMemcpyHostToDevice))
        return cudaErrorInvalidValue;
    stream->copies.push_back({to, from, bytes});
    if (!holder_of(pinned_memory, from, bytes) && !holder_of(pinned_memory, to, bytes)) drain(stream);
    return cudaSuccess;
}
