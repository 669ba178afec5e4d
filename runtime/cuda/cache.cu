/* RoPE, and the way into the cache: a warp for each head of each token. */
#include "runtime/cuda/cache.cuh"

constexpr uint32_t APPEND_WARPS = 4;

template <typename Cache> static __global__ void cache_append(KERNEL_ARGUMENT(attention_job) job) {
    uint32_t token = blockIdx.y, head = blockIdx.x * warp_count() + warp_index();
    if (head >= job.heads + 2 * job.kv_heads) return;
    uint32_t position = job.batch->position + token;
    uint32_t pairs = head < job.heads + job.kv_heads ? job.rope_pairs : 0;
    float *values = projected_head(job, token, head);
    auto cached = head < job.heads ? nullptr : cached_head<Cache>(job, position, head - job.heads);

    for (uint32_t i = lane_index(); i < pairs; i += LANES) {
        float sine, cosine, x = values[i], y = values[i + pairs];
        sincosf((float)position * job.rope_frequencies[i], &sine, &cosine);
        float2 turned = {x * cosine - y * sine, y * cosine + x * sine};
        if (cached) {
            cached[i] = Cache::narrow(turned.x);
            cached[i + pairs] = Cache::narrow(turned.y);
        } else {
            values[i] = turned.x;
            values[i + pairs] = turned.y;
        }
    }
    if (!cached) return;
    for (uint32_t i = 2 * pairs + lane_index(); i < job.padded_head_size; i += LANES)
        cached[i] = Cache::narrow(i < job.head_size ? values[i] : 0);
}

cudaError_t launch_cache_append(const cuda_queue *queue, const attention_job *job) {
    dim3 blocks(DIV_UP(job->heads + 2 * job->kv_heads, APPEND_WARPS), job->tokens);
    auto kernel = job->kind == CACHE_F16 ? cache_append<f16_cache> : cache_append<f32_cache>;
    return launch(queue, kernel, {blocks, APPEND_WARPS, 0}, *job);
}
