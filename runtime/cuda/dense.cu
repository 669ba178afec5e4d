/* The kernels around a product by cuBLAS: both operands to f16, and the products to the output. */
#include "runtime/cuda/matrix.cuh"
#include "runtime/cuda/projection.cuh"
#include "runtime/cuda/rotation.cuh"

constexpr uint32_t NARROW_WARPS = 4, UNPACK_WARPS = 16, DELIVER_WARPS = 8;

/* The power of two that a row is divided by: it brings the largest magnitude to between 2^14 and 2^15, unless the
 * row is so small that the factor itself would not be a normal float. */
static DEVICE float row_factor(float largest) {
    constexpr uint32_t EXPONENT_BITS = 0x7f800000;
    return fmaxf(__uint_as_float(__float_as_uint(largest) & EXPONENT_BITS) * 0x1p-14F, 0x1p-126F);
}

static DEVICE term_pairs split_to_f16(float first, float second) {
    uint32_t high = f16_pair(first, second);
    float2 taken = floats_of_f16_pair(high);
    return {high, f16_pair(first - taken.x, second - taken.y)};
}

static DEVICE void store_octet(const dense_operand &to, uint32_t row, uint32_t column,
                               const float (&values)[OCTET_COLUMNS], float inverse_factor) {
    term_pairs pairs[OCTET_COLUMNS / 2];
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS / 2; i++)
        pairs[i] = split_to_f16(values[2 * i] * inverse_factor, values[2 * i + 1] * inverse_factor);
    size_t at = (size_t)row * to.stride + column;
    store(to.terms[0] + at, uint4{pairs[0].high, pairs[1].high, pairs[2].high, pairs[3].high});
    if (to.terms[1]) store(to.terms[1] + at, uint4{pairs[0].low, pairs[1].low, pairs[2].low, pairs[3].low});
}

static DEVICE float largest_of(const float (&values)[OCTET_COLUMNS], float largest) {
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

struct input_octet {
    float values[OCTET_COLUMNS];
};

/* By a whole warp. */
static DEVICE input_octet prepared_octet(const projection_input &in, const float *row, row_moments moments,
                                         uint32_t column) {
    float4 a = load_quad(in, row, column), b = load_quad(in, row, column + QUAD_COLUMNS);
    if (in.gain) {
        a = normalize_quad(in, a, moments, column);
        b = normalize_quad(in, b, moments, column + QUAD_COLUMNS);
    }
    input_octet octet = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    if (in.rotates) rotate_columns(octet.values, column, in.columns);
    return octet;
}

/* A warp for each token. */
static __global__ void narrow(KERNEL_ARGUMENT(narrow_job) job) {
    uint32_t token = blockIdx.x * warp_count() + warp_index();
    if (token >= job.in.tokens) return;
    const float *row = input_row(job.in, token);
    row_moments moments = job.in.gain ? measure_row(job.in, row) : row_moments{};
    uint32_t first = lane_index() * OCTET_COLUMNS, stride = LANES * OCTET_COLUMNS;

    float largest = 0;
    for (uint32_t column = first; column - first < job.to.stride; column += stride)
        largest = largest_of(prepared_octet(job.in, row, moments, column).values, largest);
    float factor = row_factor(warp_max(largest));
    if (lane_index() == 0) job.to.factors[token] = factor;
    for (uint32_t column = first; column - first < job.to.stride; column += stride) {
        input_octet octet = prepared_octet(job.in, row, moments, column);
        if (column < job.to.stride) store_octet(job.to, token, column, octet.values, 1 / factor);
    }
}

/* A block for each panel. It decodes the panel twice, first to find each row's range. */
static __global__ void __launch_bounds__(UNPACK_WARPS *LANES) unpack(KERNEL_ARGUMENT(unpack_job) job) {
    auto ranges = reinterpret_cast<float(*)[PANEL_ROWS]>(shared_memory());
    block_place at = lane_place();
    uint32_t row = blockIdx.x * PANEL_ROWS + at.row;
    uint32_t first = warp_index() * BLOCK_COLUMNS + at.octet * OCTET_COLUMNS, stride = warp_count() * BLOCK_COLUMNS;

    float largest[2] = {};
    for (uint32_t column = first; column < job.to.stride; column += stride) {
        octet_values values = decode_octets(job.weight, job.first_row + row, column);
        for (uint32_t r = 0; r < 2; r++)
            largest[r] = largest_of(values.rows[r], largest[r]);
    }
    for (uint32_t r = 0; r < 2; r++) {
        largest[r] = warp_max<BLOCK_OCTETS>(largest[r]);
        if (at.octet == 0) ranges[warp_index()][at.row + r] = largest[r];
    }
    __syncthreads();

    float inverse_factors[2];
    for (uint32_t r = 0; r < 2; r++) {
        for (uint32_t w = 0; w < warp_count(); w++)
            largest[r] = fmaxf(largest[r], ranges[w][at.row + r]);
        float factor = row_factor(largest[r]);
        if (first == 0 && row + r < job.to.rows) job.to.factors[row + r] = factor;
        inverse_factors[r] = 1 / factor;
    }
    for (uint32_t column = first; column < job.to.stride; column += stride) {
        octet_values values = decode_octets(job.weight, job.first_row + row, column);
#pragma unroll
        for (uint32_t r = 0; r < 2; r++)
            if (row + r < job.to.rows) store_octet(job.to, row + r, column, values.rows[r], inverse_factors[r]);
    }
}

static __global__ void deliver(KERNEL_ARGUMENT(deliver_job) job) {
    uint32_t row = blockIdx.x * blockDim.x + threadIdx.x, token = blockIdx.y;
    if (row >= job.weights.rows) return;
    float y = job.products[(size_t)token * job.stride + row] * job.weights.factors[row] * job.inputs.factors[token];
    if (job.bias) y += job.bias[row];
    float *to = job.out.rows + (size_t)token * job.out.width + row;
    *to = combine(job.out, job.out.mode == OUTPUT_ADD || job.out.mode == OUTPUT_GATE ? *to : 0, y);
}

cudaError_t launch_narrow(const cuda_queue *queue, const narrow_job *job) {
    return launch(queue, narrow, {dim3(DIV_UP(job->in.tokens, NARROW_WARPS)), NARROW_WARPS, 0}, *job);
}

cudaError_t launch_unpack(const cuda_queue *queue, const unpack_job *job) {
    uint32_t warps = MIN_OF(UNPACK_WARPS, job->weight.layout.blocks);
    uint32_t shared_bytes = warps * (uint32_t)sizeof(float[PANEL_ROWS]);
    return launch(queue, unpack, {dim3(DIV_UP(job->to.rows, PANEL_ROWS)), warps, shared_bytes}, *job);
}

cudaError_t launch_deliver(const cuda_queue *queue, const deliver_job *job) {
    uint32_t warps = MIN_OF(DELIVER_WARPS, DIV_UP(job->weights.rows, LANES));
    return launch(queue, deliver, {dim3(DIV_UP(job->weights.rows, warps * LANES), job->inputs.rows), warps, 0}, *job);
}
