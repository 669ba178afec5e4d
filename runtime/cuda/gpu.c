#include "runtime/cuda/gpu.h"

#include <stdio.h>

enum {
    MIN_COMPUTE_MAJOR = 8, /* the first with bf16 tensor cores and asynchronous copies */
    FLOAT8_ARCHITECTURE = 89,
    OVERLAP_ARCHITECTURE = 90,
};

bool cuda_ok(cudaError_t status, const char *doing, qerror *err) {
    return status == cudaSuccess || fail(err, "CUDA failed while %s: %s", doing, cudaGetErrorString(status));
}

static bool find_device(struct cudaDeviceProp *properties, qerror *why) {
    int driver = 0, devices = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return fail(why, "no NVIDIA driver is installed");
    cudaError_t status = cudaGetDeviceCount(&devices);
    if (status == cudaErrorInsufficientDriver)
        return fail(why, "the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs %d", driver / 1000,
                    driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorNoDevice || (status == cudaSuccess && devices == 0))
        return fail(why, "the NVIDIA driver shows no GPU");
    if (!cuda_ok(status, "starting", why) || !cuda_ok(cudaGetDeviceProperties(properties, 0), "starting", why))
        return false;
    if (properties->major < MIN_COMPUTE_MAJOR)
        return fail(why, "the %s is sm_%d%d, and the CUDA back end needs sm_%d0 or later", properties->name,
                    properties->major, properties->minor, MIN_COMPUTE_MAJOR);
    return true;
}

bool cuda_is_available(qerror *why) {
    struct cudaDeviceProp properties;
    return find_device(&properties, why);
}

bool cuda_free_bytes(uint64_t *bytes, qerror *err) {
    cuda_tuning tuning;
    size_t free_bytes, total_bytes;
    if (!tuning_from_environment(&tuning, err) || !cuda_ok(cudaMemGetInfo(&free_bytes, &total_bytes), "starting", err))
        return false;
    *bytes = tuning.megabytes ? MIN_OF(tuning.megabytes * UINT64_C(1000000), free_bytes) : free_bytes;
    return true;
}

bool gpu_open(gpu *device, qerror *err) {
    struct cudaDeviceProp properties;
    int architecture;
    if (!find_device(&properties, err) || !tuning_from_environment(&device->queue.tuning, err) ||
        !cuda_ok(find_compiled_architecture(&architecture), "starting", err))
        return false;
    snprintf(device->name, sizeof device->name, "%.*s", (int)sizeof device->name - 1, properties.name);
    device->queue.multiprocessors = (uint32_t)properties.multiProcessorCount;
    device->queue.shared_bytes = (uint32_t)properties.sharedMemPerBlockOptin;
    device->queue.has_float8 = 10 * properties.major + properties.minor >= FLOAT8_ARCHITECTURE;
    device->queue.overlaps = architecture >= OVERLAP_ARCHITECTURE && device->queue.tuning.overlap;
    device->queue.paired_shared_bytes =
        (uint32_t)(properties.sharedMemPerMultiprocessor / 2 - properties.reservedSharedMemPerBlock);
    return cuda_ok(cudaStreamCreateWithFlags(&device->queue.stream, cudaStreamNonBlocking), "starting", err);
}

void gpu_close(gpu *device) {
    if (device->queue.stream) cudaStreamDestroy(device->queue.stream);
    *device = (gpu){0};
}

static bool fail_for_memory(const gpu *device, size_t bytes, const char *purpose, qerror *err) {
    size_t free_bytes = 0, total_bytes = 0;
    cudaGetLastError(); /* or cuBLAS would later take this failure for its own */
    cudaMemGetInfo(&free_bytes, &total_bytes);
    return fail(err,
                "not enough GPU memory for %s: %s needed, and the %s has %s free of %s; give the context as -c, so "
                "that layers move to the CPU, or use --device cpu",
                purpose, text_of_bytes(bytes).text, device->name, text_of_bytes(free_bytes).text,
                text_of_bytes(total_bytes).text);
}

bool gpu_reserve(gpu *device, gpu_buffer *memory, size_t bytes, const char *purpose, qerror *err) {
    if (bytes <= memory->bytes) return true;
    gpu_release(device, memory);
    void *data = NULL;
    cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) return fail_for_memory(device, bytes, purpose, err);
    if (!cuda_ok(status, "allocating memory", err)) return false;
    *memory = (gpu_buffer){data, bytes};
    device->held_bytes += bytes;
    device->peak_bytes = MAX_OF(device->peak_bytes, device->held_bytes);
    return true;
}

/* A failure here is one of earlier work, and stays for the next call that is checked. */
void gpu_release(gpu *device, gpu_buffer *memory) {
    if (!memory->data) return;
    cudaStreamSynchronize(device->queue.stream);
    cudaFree(memory->data);
    device->held_bytes -= memory->bytes;
    device->releases++;
    *memory = (gpu_buffer){0};
}

bool gpu_copy(const gpu *device, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, qerror *err) {
    return !bytes || cuda_ok(cudaMemcpyAsync(to, from, bytes, kind, device->queue.stream), "copying", err);
}
