/* attend(), and the caches of keys and values as they grow. */
#include "runtime/cuda/state.h"

enum { MIN_CACHE_POSITIONS = 256 };

static uint32_t head_bytes(const backend_config *config) {
    size_t bytes = ROUND_UP(config->shape->head_size, HEAD_ALIGNMENT) * cache_element_bytes(config->cache);
    return (uint32_t)ROUND_UP(bytes + (config->cache == CACHE_INT8 ? sizeof(float) : 0), HEAD_BYTE_ALIGNMENT);
}

static size_t position_bytes(const backend_config *config) {
    return (size_t)2 * config->shape->kv_heads * head_bytes(config);
}

/* Doubles a cache until it holds `needed` positions, and keeps the first `kept`. */
static bool grow_cache(cuda_backend *cuda, gpu_buffer *cache, uint32_t needed, uint32_t kept) {
    size_t bytes = position_bytes(&cuda->config);
    if (cuda->failed || cache->bytes >= needed * bytes) return !cuda->failed;
    uint32_t capacity = MIN_CACHE_POSITIONS;
    while (capacity < needed)
        capacity *= 2;
    gpu_buffer old = *cache;
    *cache = (gpu_buffer){};
    bool ok =
        cuda_reserve(cuda, cache, MIN_OF(capacity, cuda->config.context) * bytes, "the cache of keys and values") &&
        cuda_copy(cuda, cache->data, old.data, MIN_OF(old.bytes, kept * bytes), cudaMemcpyDeviceToDevice);
    gpu_release(&cuda->device, &old);
    return ok;
}

void cuda_copy_cache(backend *self, uint32_t to, uint32_t from, uint32_t positions) {
    cuda_backend *cuda = cuda_of(self);
    if (grow_cache(cuda, &cuda->caches[to], positions, 0))
        cuda_copy(cuda, cuda->caches[to].data, cuda->caches[from].data, positions * position_bytes(&cuda->config),
                  cudaMemcpyDeviceToDevice);
}

static void run_attention(cuda_backend *cuda, gpu_buffer *caches, attention_job *job) {
    const cuda_queue *queue = &cuda->device.queue;
    job->capacity = UINT32_MAX;
    for (uint32_t i = 0; i < job->sequences; i++) {
        if (!grow_cache(cuda, &caches[i], cuda->position + cuda->tokens, cuda->position)) return;
        job->caches[i] = caches[i].data;
        job->capacity = MIN_OF(job->capacity, (uint32_t)(caches[i].bytes / position_bytes(&cuda->config)));
    }
    replay_note_cache(&cuda->shelf, job->capacity);
    if (!cuda_reserve(cuda, &cuda->partials, attention_scratch_bytes(queue, job), "attention")) return;
    job->scratch = cuda->partials.data;
    cuda_check(cuda, launch_attention(queue, job), "attending");
}

void cuda_attend(backend *self, const attention_form *form, uint32_t first_cache, float *qkv, float *out) {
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
                         .head_norms = {cuda_describe_rows(shape, form->query_norm, NULL, 1, shape->head_size),
                                        cuda_describe_rows(shape, form->key_norm, NULL, 1, shape->head_size)},
                         .norms_follow_rope = shape->head_norms_follow_rope,
                         .scale = shape->attention_scale,
                         .score_cap = shape->score_cap,
                         .window = form->window ? form->window : MAX_CONTEXT,
                         .slopes = shape->alibi ? cuda->slopes.data : NULL,
                         .counters = cuda->counters.data,
                         .kind = cuda->config.cache};
    for (uint32_t first = 0; first < cuda->sequences; first += MAX_JOB_SEQUENCES) {
        job.sequences = MIN_OF(MAX_JOB_SEQUENCES, cuda->sequences - first);
        job.qkv = qkv + (size_t)first * job.tokens * decoder_qkv_width(shape);
        job.out = out + (size_t)first * job.tokens * job.heads * job.head_size;
        run_attention(cuda, &cuda->caches[first_cache + first], &job);
    }
}
