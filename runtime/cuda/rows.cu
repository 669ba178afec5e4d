/* What is done to whole rows between two projections. */
#include "runtime/cuda/projection.cuh"

constexpr uint32_t ROW_WARPS = 4, BLEND_WARPS = 8;

/* A warp for each row. */
static __global__ void normalize(KERNEL_ARGUMENT(normalize_job) job) {
    take_turn();
    uint32_t token = blockIdx.x * warp_count() + warp_index();
    if (token >= job.in.tokens) return;
    normalize_row(job.in, input_row(job.in, token), job.in.rows != job.out, job.out + (size_t)token * job.in.columns);
}

/* A thread for each column of each row. */
static __global__ void blend(KERNEL_ARGUMENT(blend_job) job) {
    take_turn();
    const row_share *shares = job.how.shares + (size_t)blockIdx.x * job.how.terms;
    uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= job.width) return;
    float *out = job.out + (size_t)blockIdx.x * job.width + column, sum = job.how.adds ? *out : 0;
#pragma unroll 8
    for (uint32_t i = 0; i < job.how.terms; i++)
        sum += shares[i].weight * job.in[(size_t)shares[i].row * job.width + column];
    *out = sum;
}

/* routing_choose() without its sorting, by a warp for each row. Each round finds the best expert after the last. */
static __global__ void choose_experts(KERNEL_ARGUMENT(routing_job) job) {
    take_turn();
    const float *logits = job.logits + (size_t)blockIdx.x * job.experts;
    uint32_t first_place = blockIdx.x * job.chosen;
    ranked last = {INFINITY, 0};
    float peak = 0, chosen_total = 0, total = 0;
    for (uint32_t rank = 0; rank < job.chosen; rank++) {
        ranked best = {-INFINITY, job.experts - 1};
        for (uint32_t e = lane_index(); e < job.experts; e += LANES)
            if (last.precedes({logits[e], e}) && !best.precedes({logits[e], e})) best = {logits[e], e};
        last = warp_best(best);
        if (rank == 0) peak = last.score;
        float weight = expf(last.score - peak);
        chosen_total += weight;
        if (lane_index() != rank % LANES) continue;
        job.choices[first_place + rank] = last.index;
        job.shares[first_place + rank] = {first_place + rank, weight};
    }
    for (uint32_t e = lane_index(); e < job.experts; e += LANES)
        total += (job.renormalizes ? 0 : expf(logits[e] - peak)) + logits[e] * 0; /* passes a NaN on */
    total = warp_sum(total) + (job.renormalizes ? chosen_total : 0);
    for (uint32_t rank = lane_index(); rank < job.chosen; rank += LANES)
        job.shares[first_place + rank].weight /= total;
}

cudaError_t launch_normalize(const cuda_queue *queue, const normalize_job *job) {
    return launch(queue, normalize, {dim3(DIV_UP(job->in.tokens, ROW_WARPS)), ROW_WARPS, 0}, *job);
}

cudaError_t launch_blend(const cuda_queue *queue, const blend_job *job) {
    uint32_t warps = MIN_OF(BLEND_WARPS, DIV_UP(job->width, LANES));
    return launch(queue, blend, {dim3(job->how.count, DIV_UP(job->width, warps * LANES)), warps, 0}, *job);
}

cudaError_t launch_routing(const cuda_queue *queue, const routing_job *job) {
    return launch(queue, choose_experts, {dim3(job->rows), 1, 0}, *job);
}
