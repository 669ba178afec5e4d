/* Inputs that a matrix wants reordered or rounded. Both need the whole row, so they get a kernel before the product. */
#include "runtime/cuda/projection.cuh"
#include "runtime/input_rounding.h"

constexpr uint32_t CONDITION_WARPS = 16;

static DEVICE void gather_normed(const condition_job &job, float *out) {
    const projection_input &in = job.in;
    const float *row = input_row(in, blockIdx.x);
    row_moments moments = in.gain ? measure_row(in, row) : row_moments{0, 1};
    for (uint32_t column = threadIdx.x; column < in.columns; column += blockDim.x) {
        uint32_t from = job.order ? min(job.order[column], in.columns - 1) : column;
        out[column] = in.gain ? normed(in, moments, row, from) : row[from];
    }
}

static DEVICE void rotate_in_place(uint32_t columns, float *row) {
    for (uint32_t column = threadIdx.x * QUAD_COLUMNS; column - threadIdx.x * QUAD_COLUMNS < columns;
         column += blockDim.x * QUAD_COLUMNS) {
        float quad[QUAD_COLUMNS];
        for (uint32_t i = 0; i < QUAD_COLUMNS; i++)
            quad[i] = column + i < columns ? row[column + i] : 0;
        rotate_columns(quad, column, columns);
        for (uint32_t i = 0; i < QUAD_COLUMNS; i++)
            if (column + i < columns) row[column + i] = quad[i];
    }
}

static DEVICE input_grid find_grid(input_kind kind, uint32_t columns, const float *row) {
    auto by_warp = reinterpret_cast<float2 *>(shared_memory());
    float2 reach = {};
    for (uint32_t column = threadIdx.x; column < columns; column += blockDim.x) {
        float x = counted_in_range(kind, row[column]);
        reach = {fmaxf(reach.x, -x), fmaxf(reach.y, x)};
    }
    reach = {warp_max(reach.x), warp_max(reach.y)};
    if (lane_index() == 0) by_warp[warp_index()] = reach;
    __syncthreads();
    reach = lane_index() < warp_count() ? by_warp[lane_index()] : float2{};
    return input_grid_for(kind, warp_max(reach.x), warp_max(reach.y));
}

static DEVICE void round_in_place(const condition_job &job, float *row) {
    input_grid grid = find_grid(job.rounding, job.in.columns, row);
    auto bytes = static_cast<uint8_t *>(job.bytes.terms[0]);
    if (bytes && threadIdx.x == 0) job.bytes.factors[blockIdx.x] = grid.step;
    for (uint32_t column = threadIdx.x; column < ROUND_UP(job.in.columns, BLOCK_COLUMNS); column += blockDim.x) {
        int32_t code = 0;
        if (column < job.in.columns) row[column] = round_input(grid, row[column], &code);
        if (bytes) bytes[(size_t)blockIdx.x * job.bytes.stride + column] = (uint8_t)code;
    }
}

/* A block for each token. */
static __global__ void condition(KERNEL_ARGUMENT(condition_job) job) {
    take_turn();
    float *row = job.out + (size_t)blockIdx.x * job.in.columns;
    gather_normed(job, row);
    if (job.in.rotates) {
        __syncthreads();
        rotate_in_place(job.in.columns, row);
        __syncthreads();
    }
    if (job.rounding != INPUTS_FLOAT) round_in_place(job, row);
}

cudaError_t launch_condition(const cuda_queue *queue, const condition_job *job) {
    uint32_t warps = MIN_OF(CONDITION_WARPS, DIV_UP(job->in.columns, LANES * QUAD_COLUMNS));
    return launch(queue, condition, {dim3(job->in.tokens), warps, warps * (uint32_t)sizeof(float2)}, *job);
}
