#include "runtime/cuda/weights.h"

#include "format/minifloat.h"
#include "runtime/placement.h"

#include <omp.h>
#include <stdatomic.h>
#include <string.h>

/* One thread copies out of the page cache several times more slowly than the bus can carry. */
enum { PIECE_BYTES = 4 << 20, MAX_READERS = 8 };

static const char COPYING[] = "copying the weights";

typedef struct {
    const gpu_weights *weights;
    atomic_size_t next; /* the first byte that no reader has taken */
    atomic_bool failed;
} upload;

/* A piece is checked while the one before it travels, which leaves it in the CPU's cache for the copy. */
static bool copy_pieces(upload *work, cudaStream_t stream, void *pinned, qerror *err) {
    const gpu_buffer *memory = &work->weights->memory;
    for (size_t at; !work->failed && (at = atomic_fetch_add(&work->next, PIECE_BYTES)) < memory->bytes;) {
        size_t bytes = MIN_OF(PIECE_BYTES, memory->bytes - at);
        uint64_t offset = work->weights->file_offset + at;
        if (!qfile_check(work->weights->file, offset, bytes, err) ||
            !cuda_ok(cudaStreamSynchronize(stream), COPYING, err))
            return false;
        memcpy(pinned, qfile_data(work->weights->file, offset), bytes);
        uint8_t *to = (uint8_t *)memory->data + at;
        if (!cuda_ok(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, stream), COPYING, err)) return false;
    }
    return true;
}

static bool run_reader(upload *work, qerror *err) {
    cudaStream_t stream;
    if (!cuda_ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), COPYING, err)) return false;
    void *pinned = NULL;
    bool ok = cuda_ok(cudaMallocHost(&pinned, MIN_OF(PIECE_BYTES, work->weights->memory.bytes)), COPYING, err) &&
              copy_pieces(work, stream, pinned, err);
    cudaError_t arrival = cudaStreamSynchronize(stream);
    if (pinned) cudaFreeHost(pinned);
    cudaStreamDestroy(stream);
    return ok && cuda_ok(arrival, COPYING, err);
}

static int reader_count(size_t bytes) {
    return (int)MIN_OF(DIV_UP(bytes, PIECE_BYTES), (size_t)MIN_OF(omp_get_max_threads(), MAX_READERS));
}

bool weights_upload(gpu_weights *weights, gpu *device, const qfile *file, byte_range range, qerror *err) {
    if (!range.end) range = placement_of_tensors(file, 0);
    size_t bytes = range.end - range.first;
    if (!bytes) return true;
    *weights = (gpu_weights){file, .file_offset = range.first};
    if (!gpu_reserve(device, &weights->memory, bytes, "the weights", err)) return false;

    upload work = {.weights = weights};
#pragma omp parallel num_threads(reader_count(bytes))
    {
        qerror mine;
        if (!run_reader(&work, &mine) && !atomic_exchange(&work.failed, true)) *err = mine;
    }
    return !work.failed;
}

static const scale_reading READINGS[SCALE_KINDS] = {
    [SCALES_BF16] = {4, 0, .selectors = {0x1044, 0x3244}},
    [SCALES_BF16_OFFSET] = {8, 4, {0x1044, 0x1044}, .offset_bits = 0xffff0000},
    [SCALES_F32] = {8, 4, .selectors = {0x3210, 0x3210}},
    [SCALES_F32_OFFSET] = {16, 8, {0x3210, 0x3210}, .offset_follows = true},
    [SCALES_F24_ZERO] = {8, 4, {0x3214, 0x3214}, .shift_bits = ~F24_BITS, LOWEST_ZERO_SHIFT},
    [SCALES_NESTED] = {2},
    [SCALES_BF16_SHIFT] = {4, 0, {0x1044, 0x3244}, {0, 16}, .shift_bits = SHIFTS - 1, LOWEST_SHIFT},
};

static float reach_of(const matrix_layout *layout) {
    uint32_t middle = 1U << (layout->encoding.bits - 1);
    switch (layout->encoding.codes) {
    case CODES_UNIFORM: return (float)middle;
    case CODES_MINIFLOAT: return minifloat_level(layout->encoding.bits, middle - 1);
    default: return largest_magnitude(layout->codebook, MAX_CODEBOOK_ENTRIES);
    }
}

device_matrix weights_matrix(const gpu_weights *weights, const qtensor *tensor, uint32_t slice) {
    device_matrix matrix = {
        .data = (const uint8_t *)weights->memory.data + (slice_offset(tensor, slice) - weights->file_offset),
        .layout = tensor->layout,
        .reading = READINGS[tensor->layout.encoding.scales],
        .group_reciprocal = DIV_UP((uint64_t)1 << GROUP_RECIPROCAL_BITS, tensor->layout.group_blocks),
    };
    const encoding *stored = &tensor->layout.encoding;
    if (stored->codes == CODES_TABLE)
        memcpy(matrix.layout.codebook, qfile_data(weights->file, slice_offset(tensor, slice)),
               sizeof(float[TABLE_ENTRIES]));
    matrix.reach = reach_of(&matrix.layout);
    return matrix;
}
