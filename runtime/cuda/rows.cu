/* What is done to whole rows between two projections. */
#include "runtime/cuda/projection.cuh"

constexpr uint32_t ROW_WARPS = 4;

/* A warp for each row. */
static __global__ void normalize(KERNEL_ARGUMENT(normalize_job) job) {
    uint32_t token = blockIdx.x * warp_count() + warp_index();
    if (token >= job.in.tokens) return;
    normalize_row(job.in, input_row(job.in, token), job.in.rows != job.out, job.out + (size_t)token * job.in.columns);
}

/* A block for each row. */
static __global__ void blend(KERNEL_ARGUMENT(blend_job) job) {
    const row_share *shares = job.how.shares + (size_t)blockIdx.x * job.how.terms;
    float *out = job.out + (size_t)blockIdx.x * job.width;
    for (uint32_t column = threadIdx.x; column < job.width; column += blockDim.x) {
        float sum = job.how.adds ? out[column] : 0;
        for (uint32_t i = 0; i < job.how.terms; i++)
            sum += shares[i].weight * job.in[(size_t)shares[i].row * job.width + column];
        out[column] = sum;
    }
}

cudaError_t launch_normalize(const cuda_queue *queue, const normalize_job *job) {
    return launch(queue, normalize, {dim3(DIV_UP(job->in.tokens, ROW_WARPS)), ROW_WARPS, 0}, *job);
}

cudaError_t launch_blend(const cuda_queue *queue, const blend_job *job) {
    constexpr uint32_t MAX_WARPS = 32;
    return launch(queue, blend, {dim3(job->how.count), MIN_OF(MAX_WARPS, DIV_UP(job->width, LANES)), 0}, *job);
}
