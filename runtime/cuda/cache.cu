/* The heads' norms, RoPE, and the way into the cache, for batches with several tokens in a sequence. */
#include "runtime/cuda/cache.cuh"

constexpr uint32_t APPEND_WARPS = 16;

/* A warp for each head of each token. */
template <typename Cache> static __global__ void cache_append(KERNEL_ARGUMENT(attention_job) job) {
    uint32_t row = blockIdx.y, head = blockIdx.x * warp_count() + warp_index();
    uint32_t position = job.batch->position + row % job.tokens;
    auto angles = reinterpret_cast<float2 *>(shared_memory());
    find_angles(job, position, angles);
    __syncthreads();
    take_turn();
    if (head >= job.heads + 2 * job.kv_heads) return;
    float *values = projected_head(job, row, head);
    if (head < job.heads + job.kv_heads) turn_head(job, head >= job.heads, angles, values);
    if (head >= job.heads)
        store_head<Cache>(job, values, cached_head(job, row / job.tokens, position, head - job.heads));
}

cudaError_t launch_cache_append(const cuda_queue *queue, const attention_job *job) {
    uint32_t heads = job->heads + 2 * job->kv_heads, blocks = DIV_UP(heads, APPEND_WARPS);
    auto kernel = job->kind == CACHE_F16   ? cache_append<f16_cache>
                  : job->kind == CACHE_F32 ? cache_append<f32_cache>
                                           : cache_append<int8_cache>;
    return launch(
        queue, kernel,
        {dim3(blocks, job->tokens * job->sequences), DIV_UP(heads, blocks), job->rope_pairs * (uint32_t)sizeof(float2)},
        *job);
}
