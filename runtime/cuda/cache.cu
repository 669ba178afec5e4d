/* The heads' norms, RoPE, and the way into the cache: a warp for each head of each token. */
#include "runtime/cuda/cache.cuh"
#include "runtime/cuda/projection.cuh"

#include <float.h>

constexpr uint32_t APPEND_WARPS = 4;

/* Stores a head's scale, and returns what its elements are to be multiplied by. The sum carries a NaN into it. */
static DEVICE float store_scale(const attention_job &job, const float *values, uint8_t *cached) {
    float peak = 0, poison = 0;
    for (uint32_t i = lane_index(); i < job.head_size; i += LANES) {
        peak = fmaxf(peak, fabsf(values[i]));
        poison += values[i] * 0;
    }
    float scale = warp_max(peak) / INT8_MAX + warp_sum(poison);
    if (lane_index() == 0) store(cached + job.padded_head_size, scale);
    return scale < FLT_MIN ? 0 : 1 / scale;
}

static DEVICE void normalize_head(const projection_input &norm, float *values) {
    __syncwarp();
    normalize_row(norm, values, false, values);
    __syncwarp();
}

static DEVICE void turn_head(const attention_job &job, const projection_input &norm, uint32_t position, float *values) {
    if (norm.gain && !job.norms_follow_rope) normalize_head(norm, values);
    for (uint32_t i = lane_index(); i < job.rope_pairs; i += LANES) {
        float sine, cosine, x = values[i] * job.rope->gain, y = values[i + job.rope_pairs] * job.rope->gain;
        sincosf((float)position * job.rope->frequencies[i], &sine, &cosine);
        values[i] = x * cosine - y * sine;
        values[i + job.rope_pairs] = y * cosine + x * sine;
    }
    if (norm.gain && job.norms_follow_rope) normalize_head(norm, values);
}

template <typename Cache> static __global__ void cache_append(KERNEL_ARGUMENT(attention_job) job) {
    uint32_t token = blockIdx.y, head = blockIdx.x * warp_count() + warp_index();
    if (head >= job.heads + 2 * job.kv_heads) return;
    uint32_t position = job.batch->position + token;
    float *values = projected_head(job, token, head);
    if (head < job.heads + job.kv_heads) turn_head(job, job.head_norms[head >= job.heads], position, values);
    if (head < job.heads) return;
    __syncwarp();
    uint8_t *cached = cached_head(job, position, head - job.heads);
    float factor = Cache::IS_SCALED ? store_scale(job, values, cached) : 1;
    for (uint32_t i = lane_index(); i < job.padded_head_size; i += LANES)
        store(cached + i * sizeof(typename Cache::element), Cache::narrow(i < job.head_size ? values[i] * factor : 0));
}

cudaError_t launch_cache_append(const cuda_queue *queue, const attention_job *job) {
    dim3 blocks(DIV_UP(job->heads + 2 * job->kv_heads, APPEND_WARPS), job->tokens);
    auto kernel = job->kind == CACHE_F16   ? cache_append<f16_cache>
                  : job->kind == CACHE_F32 ? cache_append<f32_cache>
                                           : cache_append<int8_cache>;
    return launch(queue, kernel, {blocks, APPEND_WARPS, 0}, *job);
}
