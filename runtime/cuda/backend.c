/* runtime/backend.h on one GPU: turns each operation into a job for the launchers, and keeps the first failure. */
#include "runtime/cuda/blas.h"
#include "runtime/cuda/weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_CACHE_POSITIONS = 256,
    /* The fused kernel passes over the weights once for every eight tokens. Unpacking a 4-bit matrix and reading it
     * back moves as many bytes as eight or nine passes do. */
    BLAS_TOKENS = 64,
};

#define GUESS_COST 0.05 /* an estimate: eight tokens share one pass of the fused kernel over the weights */

typedef struct {
    backend base;
    backend_config config;
    gpu device;
    gpu_weights weights;
    gpu_buffer batch, ropes, slopes, shares, partials;
    gpu_buffer *caches;
    gpu_buffer *allocations;
    size_t allocation_count, allocation_capacity;
    blas_route *blas;
    bool blas_tried;
    uint32_t tokens, position, sequences; /* of the batch */
    bool failed;                          /* after which operations do nothing */
    qerror error;
} cuda_backend;

static cuda_backend *cuda_of(backend *self) {
    return (cuda_backend *)self;
}

/* Ends an operation, which has filled `error` unless it went well. */
static void record(cuda_backend *cuda, bool ok) {
    cuda->failed |= !ok;
    cuda->base.device_bytes = cuda->device.peak_bytes;
}

static void copy(cuda_backend *cuda, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (!cuda->failed) record(cuda, gpu_copy(&cuda->device, to, from, bytes, kind, &cuda->error));
}

static float *cuda_alloc(backend *self, size_t count, qerror *err) {
    cuda_backend *cuda = cuda_of(self);
    gpu_buffer memory = {0};
    if (!gpu_reserve(&cuda->device, &memory, MAX_OF(count, 1) * sizeof(float), "activations", err)) return NULL;
    cuda->allocations =
        must_reserve(cuda->allocations, &cuda->allocation_capacity, cuda->allocation_count + 1, sizeof memory);
    cuda->allocations[cuda->allocation_count++] = memory;
    record(cuda, true);
    return memory.data;
}

static void cuda_upload(backend *self, float *to, const float *host, size_t count) {
    copy(cuda_of(self), to, host, count * sizeof *to, cudaMemcpyHostToDevice);
}

static void cuda_download(backend *self, float *host, const float *from, size_t count) {
    copy(cuda_of(self), host, from, count * sizeof *from, cudaMemcpyDeviceToHost);
}

static void cuda_begin(backend *self, const token_batch *batch) {
    cuda_backend *cuda = cuda_of(self);
    assert(batch_rows(batch) <= MAX_BATCH && batch->position + batch->count <= cuda->config.context);
    cuda->tokens = batch->count;
    cuda->position = batch->position;
    cuda->sequences = batch->sequences;
    device_batch staged;
    staged.position = batch->position;
    size_t token_bytes = batch_rows(batch) * sizeof *batch->tokens;
    memcpy(staged.tokens, batch->tokens, token_bytes);
    copy(cuda, cuda->batch.data, &staged, offsetof(device_batch, tokens) + token_bytes, cudaMemcpyHostToDevice);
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
    record(cuda, cuda_ok(launch_embed(&cuda->device.queue, &job), "embedding", &cuda->error));
}

static projection_input describe_rows(const decoder_shape *shape, norm_vectors norm, const float *rows, uint32_t tokens,
                                      uint32_t columns) {
    uintptr_t addresses = (uintptr_t)rows | (uintptr_t)norm.gain | (uintptr_t)norm.bias;
    return (projection_input){.rows = rows,
                              .gain = norm.gain,
                              .bias = norm.bias,
                              .tokens = tokens,
                              .columns = columns,
                              .norm = shape->norm,
                              .square_weight = 1 / (float)columns,
                              .epsilon = shape->norm_epsilon,
                              .aligned = (addresses | columns * sizeof(float)) % sizeof(float[QUAD_COLUMNS]) == 0};
}

/* Column scales pass as the gain of a norm that divides by 1, so the kernels need no path for them. */
static projection_input describe_input(const cuda_backend *cuda, const projection *what, const float *rows,
                                       uint32_t tokens) {
    device_matrix first = weights_matrix(&cuda->weights, what->parts[0].weight, what->parts[0].slice);
    projection_input in = describe_rows(cuda->config.shape, what->norm, rows, tokens, first.layout.columns);
    in.rotates = first.layout.encoding.rotated;
    if (in.gain) return in;
    in.gain = matrix_column_scales(&first.layout, first.data);
    in.norm = NORM_RMS;
    in.square_weight = 0;
    in.epsilon = 1;
    return in;
}

/* Without cuBLAS the fused kernel serves every batch: as accurately, but more slowly, which the description says. */
static bool takes_blas(cuda_backend *cuda, uint32_t tokens) {
    if (tokens < tuned_or(cuda->device.queue.tuning.blas_tokens, BLAS_TOKENS)) return false;
    if (cuda->blas_tried) return cuda->blas;
    cuda->blas_tried = true;
    qerror why;
    cuda->blas = blas_open(&cuda->device, &why);
    if (!cuda->blas)
        snprintf(cuda->base.description, sizeof cuda->base.description, "%.64s, slow on long prompts: %.64s",
                 cuda->device.name, why.message);
    return cuda->blas;
}

static void cuda_project(backend *self, const projection *what, const float *in, float *out, uint32_t count) {
    cuda_backend *cuda = cuda_of(self);
    if (cuda->failed) return;
    const decoder_shape *shape = cuda->config.shape;
    projection_job job = {.in = describe_input(cuda, what, in, count),
                          .out = {.mode = what->output, .function = shape->activation, .cap = shape->logit_cap},
                          .count = what->count};
    job.out.rows = out;
    for (uint32_t i = 0; i < what->count; i++) {
        const qtensor *weight = what->parts[i].weight;
        uint32_t first_output = what->output == OUTPUT_GATE ? 0 : job.out.width;
        job.parts[i] = (projection_part){weights_matrix(&cuda->weights, weight, what->parts[i].slice),
                                         what->parts[i].bias, first_output};
        job.out.width = first_output + weight->layout.rows;
    }
    if (takes_blas(cuda, count))
        record(cuda, blas_project(cuda->blas, &job, &cuda->error));
    else
        record(cuda, cuda_ok(launch_fused_projection(&cuda->device.queue, &job), "projecting", &cuda->error));
}

static void cuda_normalize(backend *self, norm_vectors norm, const float *in, float *out, uint32_t count) {
    cuda_backend *cuda = cuda_of(self);
    if (cuda->failed) return;
    normalize_job job = {.in = describe_rows(cuda->config.shape, norm, in, count, cuda->config.shape->width)};
    job.out = out;
    record(cuda, cuda_ok(launch_normalize(&cuda->device.queue, &job), "normalizing", &cuda->error));
}

static void cuda_blend(backend *self, const row_blend *how, const float *in, float *out) {
    cuda_backend *cuda = cuda_of(self);
    size_t bytes = (size_t)how->count * how->terms * sizeof *how->shares;
    if (!cuda->failed) record(cuda, gpu_reserve(&cuda->device, &cuda->shares, bytes, "routing", &cuda->error));
    copy(cuda, cuda->shares.data, how->shares, bytes, cudaMemcpyHostToDevice);
    if (cuda->failed) return;
    blend_job job = {*how, cuda->config.shape->width, .in = in};
    job.how.shares = cuda->shares.data;
    job.out = out;
    record(cuda, cuda_ok(launch_blend(&cuda->device.queue, &job), "routing", &cuda->error));
}

static uint32_t head_bytes(const backend_config *config) {
    size_t bytes = ROUND_UP(config->shape->head_size, HEAD_ALIGNMENT) * cache_element_bytes(config->cache);
    return (uint32_t)ROUND_UP(bytes + (config->cache == CACHE_INT8 ? sizeof(float) : 0), HEAD_BYTE_ALIGNMENT);
}

static size_t position_bytes(const backend_config *config) {
    return (size_t)2 * config->shape->kv_heads * head_bytes(config);
}

/* Doubles a cache until it holds `needed` positions, and keeps the first `kept`. */
static bool grow_cache(cuda_backend *cuda, gpu_buffer *cache, uint32_t needed, uint32_t kept, qerror *err) {
    size_t bytes = position_bytes(&cuda->config);
    if (cache->bytes >= needed * bytes) return true;
    uint32_t capacity = MIN_CACHE_POSITIONS;
    while (capacity < needed)
        capacity *= 2;
    gpu_buffer old = *cache;
    *cache = (gpu_buffer){0};
    bool ok =
        gpu_reserve(&cuda->device, cache, MIN_OF(capacity, cuda->config.context) * bytes,
                    "the cache of keys and values", err) &&
        gpu_copy(&cuda->device, cache->data, old.data, MIN_OF(old.bytes, kept * bytes), cudaMemcpyDeviceToDevice, err);
    gpu_release(&cuda->device, &old);
    return ok;
}

static void cuda_copy_cache(backend *self, uint32_t to, uint32_t from, uint32_t positions) {
    cuda_backend *cuda = cuda_of(self);
    if (!cuda->failed) record(cuda, grow_cache(cuda, &cuda->caches[to], positions, 0, &cuda->error));
    copy(cuda, cuda->caches[to].data, cuda->caches[from].data, positions * position_bytes(&cuda->config),
         cudaMemcpyDeviceToDevice);
}

static bool run_attention(cuda_backend *cuda, gpu_buffer *cache, attention_job *job, qerror *err) {
    const cuda_queue *queue = &cuda->device.queue;
    if (!grow_cache(cuda, cache, cuda->position + cuda->tokens, cuda->position, err)) return false;
    job->cache = cache->data;
    job->capacity = (uint32_t)(cache->bytes / position_bytes(&cuda->config));
    if (!gpu_reserve(&cuda->device, &cuda->partials, attention_partial_bytes(queue, job), "attention", err))
        return false;
    job->partials = cuda->partials.data;
    return cuda_ok(launch_cache_append(queue, job), "filling the cache", err) &&
           cuda_ok(launch_attention(queue, job), "attending", err);
}

static void cuda_attend(backend *self, const attention_form *form, uint32_t first_cache, float *qkv, float *out) {
    cuda_backend *cuda = cuda_of(self);
    const decoder_shape *shape = cuda->config.shape;
    attention_job job = {.batch = cuda->batch.data,
                         .tokens = cuda->tokens,
                         .heads = shape->heads,
                         .kv_heads = shape->kv_heads,
                         .head_size = shape->head_size,
                         .padded_head_size = ROUND_UP(shape->head_size, HEAD_ALIGNMENT),
                         .head_bytes = head_bytes(&cuda->config),
                         .rope_pairs = form->rope == NO_ROPE ? 0 : shape->rope_pairs,
                         .rope = form->rope == NO_ROPE ? NULL : (const rope_table *)cuda->ropes.data + form->rope,
                         .head_norms = {describe_rows(shape, form->query_norm, NULL, 1, shape->head_size),
                                        describe_rows(shape, form->key_norm, NULL, 1, shape->head_size)},
                         .norms_follow_rope = shape->head_norms_follow_rope,
                         .scale = shape->attention_scale,
                         .score_cap = shape->score_cap,
                         .window = form->window ? form->window : MAX_CONTEXT,
                         .slopes = cuda->slopes.data,
                         .kind = cuda->config.cache};
    for (size_t sequence = 0; sequence < cuda->sequences && !cuda->failed; sequence++) {
        job.qkv = qkv + sequence * job.tokens * decoder_qkv_width(shape);
        job.out = out + sequence * job.tokens * job.heads * job.head_size;
        record(cuda, run_attention(cuda, &cuda->caches[first_cache + sequence], &job, &cuda->error));
    }
}

static bool cuda_finish(backend *self, qerror *err) {
    cuda_backend *cuda = cuda_of(self);
    cudaError_t status = cudaStreamSynchronize(cuda->device.queue.stream);
    if (!cuda->failed) record(cuda, cuda_ok(status, "running the model", &cuda->error));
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
    gpu_release(device, &cuda->partials);
    gpu_release(device, &cuda->shares);
    gpu_release(device, &cuda->slopes);
    gpu_release(device, &cuda->ropes);
    gpu_release(device, &cuda->batch);
    gpu_release(device, &cuda->weights.memory);
    gpu_close(device);
    free(cuda->allocations);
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
    return gpu_open(device, err) &&
           weights_upload(&cuda->weights, device, cuda->config.file, cuda->config.idle_tensors, err) &&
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
    record(cuda, true);
    return &cuda->base;
}
