/* runtime/backend.h on one GPU: turns each operation into a job for the launchers, and keeps the first failure. */
#include "runtime/cuda/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_LISTED_TOKENS = 4096 }; /* growing a buffer drops the graphs, so the lists get room to spare */

#define GUESS_COST 0.05 /* an estimate: eight tokens share one pass of the fused kernel over the weights */

static float *cuda_alloc(backend *self, size_t count, qerror *err) {
    cuda_backend *cuda = cuda_of(self);
    gpu_buffer memory = {0};
    if (!gpu_reserve(&cuda->device, &memory, MAX_OF(count, 1) * sizeof(float), "activations", err)) return NULL;
    cuda->allocations =
        must_reserve(cuda->allocations, &cuda->allocation_capacity, cuda->allocation_count + 1, sizeof memory);
    cuda->allocations[cuda->allocation_count++] = memory;
    cuda_record(cuda, true);
    return memory.data;
}

static void cuda_upload(backend *self, float *to, const float *host, size_t count) {
    cuda_copy(cuda_of(self), to, host, count * sizeof *to, cudaMemcpyHostToDevice);
}

static void cuda_download(backend *self, float *host, const float *from, size_t count) {
    cuda_copy(cuda_of(self), host, from, count * sizeof *from, cudaMemcpyDeviceToHost);
}

static void cuda_begin(backend *self, const token_batch *batch) {
    cuda_backend *cuda = cuda_of(self);
    assert(batch_rows(batch) <= MAX_BATCH && batch->position + batch->count <= cuda->config.context);
    cuda->tokens = batch->count;
    cuda->position = batch->position;
    cuda->sequences = batch->sequences;
    cuda->is_decoding = batch->is_decoding;
    device_batch staged;
    staged.position = batch->position;
    size_t token_bytes = batch_rows(batch) * sizeof *batch->tokens;
    memcpy(staged.tokens, batch->tokens, token_bytes);
    cuda_copy(cuda, cuda->batch.data, &staged, offsetof(device_batch, tokens) + token_bytes, cudaMemcpyHostToDevice);
}

static void cuda_embed(backend *self, const qtensor *tokens, const qtensor *positions, float *out) {
    cuda_backend *cuda = cuda_of(self);
    if (cuda->failed) return;
    embed_job job = {.batch = cuda->batch.data,
                     .tokens = cuda->tokens,
                     .sequences = cuda->sequences,
                     .width = (tokens ? tokens : positions)->layout.columns,
                     .first_position_row = cuda->config.shape->first_position_row,
                     .token_scale = cuda->config.shape->embedding_scale};
    if (tokens) job.token_table = weights_matrix(&cuda->weights, tokens, 0);
    if (positions) job.position_table = weights_matrix(&cuda->weights, positions, 0);
    job.out = out;
    cuda_check(cuda, launch_embed(&cuda->device.queue, &job), "embedding");
}

static void cuda_normalize(backend *self, norm_vectors norm, const float *in, float *out, uint32_t count) {
    cuda_backend *cuda = cuda_of(self);
    if (cuda->failed) return;
    normalize_job job = {.in = cuda_describe_rows(cuda->config.shape, norm, in, count, cuda->config.shape->width)};
    job.out = out;
    cuda_check(cuda, launch_normalize(&cuda->device.queue, &job), "normalizing");
}

static bool cuda_replay(backend *self, uint64_t form) {
    cuda_backend *cuda = cuda_of(self);
    const replay_request batch = {form, cuda->tokens * cuda->sequences, cuda->position + cuda->tokens};
    bool replayed = false;
    if (!cuda->failed) cuda_record(cuda, replay_start(&cuda->shelf, &cuda->device, batch, &replayed, &cuda->error));
    return replayed;
}

/* A recording has to end even after a failure, whose message then stays. */
static void cuda_end_pass(backend *self) {
    cuda_backend *cuda = cuda_of(self);
    qerror later;
    cuda_record(cuda, replay_end(&cuda->shelf, &cuda->device, cuda->failed ? &later : &cuda->error));
}

static const int32_t *upload_list(cuda_backend *cuda, const int32_t *list, size_t count, int32_t **next) {
    int32_t *place = *next;
    *next += count;
    cuda_copy(cuda, place, list, count * sizeof *list, cudaMemcpyHostToDevice);
    return place;
}

static const int32_t *cuda_pick(backend *self, const token_draw *draws, uint32_t count) {
    cuda_backend *cuda = cuda_of(self);
    pick_job job = {.vocabulary = cuda->config.shape->vocabulary};
    size_t listed = 0, room = MIN_LISTED_TOKENS;
    for (uint32_t i = 0; i < count; i++)
        listed += draws[i].penalized_count + draws[i].gap_count;
    while (room < listed)
        room *= 2;
    if (listed) {
        cuda_reserve(cuda, &cuda->lists, room * sizeof(int32_t), "sampling");
        cuda_reserve(cuda, &cuda->adjusted, sizeof(float) * job.vocabulary * MIN_OF(count, MAX_JOB_DRAWS), "sampling");
    }
    job.adjusted = cuda->adjusted.data;
    int32_t *next = cuda->lists.data;
    for (uint32_t i = 0; i < count && !cuda->failed; i++) {
        token_draw *draw = &job.draws[job.count++];
        *draw = draws[i];
        draw->penalized = upload_list(cuda, draw->penalized, draw->penalized_count, &next);
        draw->gaps = upload_list(cuda, draw->gaps, draw->gap_count, &next);
        if (job.count < MAX_JOB_DRAWS && i + 1 < count) continue;
        job.tokens = cuda->picked + (i + 1 - job.count);
        cuda_check(cuda, launch_pick(&cuda->device.queue, &job), "sampling");
        job.count = 0;
    }
    return cuda->picked;
}

static bool cuda_finish(backend *self, qerror *err) {
    cuda_backend *cuda = cuda_of(self);
    replay_note_host(&cuda->shelf);
    cuda_check(cuda, cudaStreamSynchronize(cuda->device.queue.stream), "running the model");
    if (cuda->failed) *err = cuda->error;
    return !cuda->failed;
}

static void cuda_destroy(backend *self) {
    cuda_backend *cuda = cuda_of(self);
    gpu *device = &cuda->device;
    blas_close(cuda->blas);
    for (size_t i = 0; i < cuda->allocation_count; i++)
        gpu_release(device, &cuda->allocations[i]);
    for (uint32_t layer = 0; layer < cuda->config.shape->layers; layer++)
        gpu_release(device, &cuda->caches[layer]);
    for (size_t i = 0; i < cuda->table_count; i++)
        gpu_release(device, &cuda->tables[i].matrices);
    gpu_buffer *others[] = {&cuda->batch,       &cuda->ropes,    &cuda->slopes,   &cuda->counters,
                            &cuda->conditioned, &cuda->narrowed, &cuda->partials, &cuda->shares,
                            &cuda->choices,     &cuda->lists,    &cuda->adjusted, &cuda->weights.memory};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        gpu_release(device, others[i]);
    replay_free(&cuda->shelf);
    if (cuda->picked) cudaFreeHost(cuda->picked);
    gpu_close(device);
    free(cuda->allocations);
    free(cuda->tables);
    free(cuda->caches);
    free(cuda);
}

static const backend_ops cuda_ops = {
    .alloc = cuda_alloc,
    .upload = cuda_upload,
    .download = cuda_download,
    .begin = cuda_begin,
    .embed = cuda_embed,
    .project = cuda_project,
    .project_group = project_in_turn,
    .attend = cuda_attend,
    .normalize = cuda_normalize,
    .blend = cuda_blend,
    .copy_cache = cuda_copy_cache,
    .can_mix = cuda_can_mix,
    .mix = cuda_mix,
    .pick = cuda_pick,
    .replay = cuda_replay,
    .end_pass = cuda_end_pass,
    .finish = cuda_finish,
    .destroy = cuda_destroy,
};

static bool place_table(gpu *device, gpu_buffer *memory, const void *table, size_t bytes, qerror *err) {
    return gpu_reserve(device, memory, bytes, "attention", err) &&
           gpu_copy(device, memory->data, table, bytes, cudaMemcpyHostToDevice, err);
}

static bool start(cuda_backend *cuda, qerror *err) {
    gpu *device = &cuda->device;
    const decoder_shape *shape = cuda->config.shape;
    float slopes[MAX_HEADS];
    for (uint32_t head = 0; head < shape->heads; head++)
        slopes[head] = decoder_alibi_slope(shape, head);
    if (!gpu_open(device, err)) return false;
    uint32_t *zeros = must_alloc(device->queue.multiprocessors, sizeof *zeros);
    bool ok = place_table(device, &cuda->counters, zeros, device->queue.multiprocessors * sizeof *zeros, err);
    free(zeros);
    return ok && weights_upload(&cuda->weights, device, cuda->config.file, cuda->config.weights, err) &&
           cuda_ok(cudaMallocHost((void **)&cuda->picked, MAX_BATCH * sizeof *cuda->picked), "starting", err) &&
           gpu_reserve(device, &cuda->batch, sizeof(device_batch), "a batch", err) &&
           place_table(device, &cuda->ropes, shape->ropes, sizeof shape->ropes, err) &&
           place_table(device, &cuda->slopes, slopes, shape->heads * sizeof *slopes, err);
}

backend *cuda_backend_open(const backend_config *config, qerror *err) {
    cuda_backend *cuda = must_alloc(1, sizeof *cuda);
    cuda->base = (backend){.ops = &cuda_ops, .device = "cuda", .max_batch = MAX_BATCH, .guess_cost = GUESS_COST};
    cuda->config = *config;
    cuda->caches = must_alloc(config->shape->layers, sizeof *cuda->caches);
    if (!start(cuda, err)) {
        cuda_destroy(&cuda->base);
        return NULL;
    }
    snprintf(cuda->base.description, sizeof cuda->base.description, "%s", cuda->device.name);
    cuda_record(cuda, true);
    return &cuda->base;
}
