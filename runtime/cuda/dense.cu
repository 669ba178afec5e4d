/* The kernels around a product by cuBLAS: both operands to f16 or bytes, and the products to the output. */
#include "runtime/cuda/matrix.cuh"
#include "runtime/cuda/projection.cuh"

constexpr uint32_t NARROW_WARPS = 8, UNPACK_WARPS = 16, DELIVER_WARPS = 8, DELIVER_TOKENS = 4;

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
    store(static_cast<uint16_t *>(to.terms[0]) + at, uint4{pairs[0].high, pairs[1].high, pairs[2].high, pairs[3].high});
    if (to.terms[1])
        store(static_cast<uint16_t *>(to.terms[1]) + at, uint4{pairs[0].low, pairs[1].low, pairs[2].low, pairs[3].low});
}

/* A block for each token. It prepares the row twice, first to find its range. */
static __global__ void narrow(KERNEL_ARGUMENT(narrow_job) job) {
    take_turn();
    const projection_input &in = job.in;
    auto by_warp = reinterpret_cast<float2 *>(shared_memory());
    const float *row = input_row(in, blockIdx.x);
    row_moments moments = moments_to_prepare(in, row);
    uint32_t first = threadIdx.x * OCTET_COLUMNS, stride = blockDim.x * OCTET_COLUMNS;

    float largest = 0, squares = 0;
    for (uint32_t column = first; column - first < job.to.stride; column += stride) {
        raw_octet raw = load_raw_octet(in, row, column);
        squares += sum_of_squares(raw.inputs);
        largest = largest_of(prepare_octet(in, raw, moments, column).values, largest);
    }
    float2 own = {warp_max(largest), warp_sum(squares)};
    if (lane_index() == 0) by_warp[warp_index()] = own;
    __syncthreads();
    own = lane_index() < warp_count() ? by_warp[lane_index()] : float2{};
    float factor = f16_factor(warp_max(own.x)), last_factor = norm_factor(in, warp_sum(own.y));
    if (threadIdx.x == 0) job.to.factors[blockIdx.x] = in.factor_last ? factor * last_factor : factor;

    for (uint32_t column = first; column - first < job.to.stride; column += stride) {
        octet x = prepare_octet(in, load_raw_octet(in, row, column), moments, column);
        if (column < job.to.stride) store_octet(job.to, blockIdx.x, column, x.values, 1 / factor);
    }
}

/* This thread's share of a bound on two rows' magnitudes. Scales give one without decoding anything. */
static DEVICE void bound_rows(const device_matrix &matrix, uint32_t row, uint32_t sharer, uint32_t sharers,
                              float (&largest)[2]) {
    const matrix_layout &layout = matrix.layout;
    if (layout.encoding.scales == SCALES_NONE) {
        for (uint32_t column = sharer * OCTET_COLUMNS; column < layout.columns; column += sharers * OCTET_COLUMNS) {
            octet_values values = decode_octets(matrix, row, column);
            for (uint32_t r = 0; r < 2; r++)
                largest[r] = largest_of(values.rows[r], largest[r]);
        }
        return;
    }
    for (uint32_t group = sharer; group < layout.groups; group += sharers) {
        scale_pair scaling = stored_scales(matrix, row, group);
        for (uint32_t r = 0; r < 2; r++)
            largest[r] = fmaxf(largest[r], fabsf(scaling.scales[r]) * matrix.reach + fabsf(scaling.offsets[r]));
    }
}

/* A block for each panel. */
static __global__ void __launch_bounds__(UNPACK_WARPS *LANES, 2) unpack(KERNEL_ARGUMENT(unpack_job) job) {
    auto ranges = reinterpret_cast<float (*)[PANEL_ROWS]>(shared_memory());
    block_place at = lane_place();
    uint32_t row = blockIdx.x * PANEL_ROWS + at.row;
    uint32_t first = warp_index() * BLOCK_COLUMNS + at.octet * OCTET_COLUMNS, stride = warp_count() * BLOCK_COLUMNS;

    float largest[2] = {};
    bound_rows(job.weight, job.first_row + row, first / OCTET_COLUMNS, stride / OCTET_COLUMNS, largest);
    for (uint32_t r = 0; r < 2; r++) {
        largest[r] = warp_max<BLOCK_OCTETS>(largest[r]);
        if (at.octet == 0) ranges[warp_index()][at.row + r] = largest[r];
    }
    __syncthreads();
    take_turn();

    float inverse_factors[2];
    for (uint32_t r = 0; r < 2; r++) {
        for (uint32_t w = 0; w < warp_count(); w++)
            largest[r] = fmaxf(largest[r], ranges[w][at.row + r]);
        float factor = f16_factor(largest[r]);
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

/* A block for each panel of a matrix that has one scale a row, and no offset. A uniform code less its middle is an
 * int8, and a minifloat of 8 bits stays as it is. Rows of padding get zeros. */
static __global__ void unpack_bytes(KERNEL_ARGUMENT(unpack_job) job) {
    take_turn();
    const matrix_layout &layout = job.weight.layout;
    block_place at = lane_place();
    uint32_t row = blockIdx.x * PANEL_ROWS + at.row;
    scale_pair scaling = stored_scales(job.weight, job.first_row + row, 0);
    for (uint32_t r = 0; r < 2; r++)
        if (warp_index() == 0 && at.octet == 0) job.to.factors[row + r] = scaling.scales[r];
    uint32_t middle = job.to.type == DENSE_INT8 ? 1U << (layout.encoding.bits - 1) : 0;
    with_integer_codec(layout.encoding, [&](auto codec) {
        for (uint32_t block = warp_index(); block < layout.blocks; block += warp_count()) {
            auto octets = codec.fetch(codes_of(job.weight, job.first_row + row, block), at);
            uint32_t column = block * BLOCK_COLUMNS + at.octet * OCTET_COLUMNS;
#pragma unroll
            for (uint32_t r = 0; r < 2; r++) {
                uint64_t bytes = 0;
#pragma unroll
                for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
                    if (column + i < layout.columns && row + r < job.to.rows)
                        bytes |= (uint64_t)(uint8_t)(codec.code(octets.rows[r], i) - middle) << 8 * i;
                store(static_cast<uint8_t *>(job.to.terms[0]) + (size_t)(row + r) * job.to.stride + column, bytes);
            }
        }
    });
}

/* A thread takes one row for a few tokens, and loads all before it stores any. */
static __global__ void deliver(KERNEL_ARGUMENT(deliver_job) job) {
    take_turn();
    uint32_t row = blockIdx.x * blockDim.x + threadIdx.x, first_token = blockIdx.y * DELIVER_TOKENS;
    if (row >= job.weights.rows) return;
    float factor = job.weights.factors[row], bias = job.bias ? job.bias[row] : 0;
    float y[DELIVER_TOKENS], earlier[DELIVER_TOKENS];
#pragma unroll
    for (uint32_t i = 0; i < DELIVER_TOKENS; i++) {
        size_t token = min(first_token + i, job.inputs.rows - 1);
        float product = job.products[token * job.stride + row];
        if (job.weights.type == DENSE_INT8) product = (float)(int32_t)__float_as_uint(product);
        y[i] = product * factor * job.inputs.factors[token] + bias;
        earlier[i] =
            job.out.mode == OUTPUT_ADD || job.out.mode == OUTPUT_GATE ? job.out.rows[token * job.out.width + row] : 0;
    }
#pragma unroll
    for (uint32_t i = 0; i < DELIVER_TOKENS; i++)
        if (first_token + i < job.inputs.rows)
            job.out.rows[(size_t)(first_token + i) * job.out.width + row] = combine(job.out, earlier[i], y[i]);
}

cudaError_t launch_narrow(const cuda_queue *queue, const narrow_job *job) {
    uint32_t warps = MIN_OF(NARROW_WARPS, DIV_UP(job->to.stride, LANES * OCTET_COLUMNS));
    return launch(queue, narrow, {dim3(job->in.tokens), warps, warps * (uint32_t)sizeof(float2)}, *job);
}

cudaError_t launch_unpack(const cuda_queue *queue, const unpack_job *job) {
    uint32_t warps = MIN_OF(UNPACK_WARPS, job->weight.layout.blocks);
    uint32_t shared_bytes = warps * (uint32_t)sizeof(float[PANEL_ROWS]);
    return launch(queue, job->to.type == DENSE_F16 ? unpack : unpack_bytes,
                  {dim3(DIV_UP(job->to.rows, PANEL_ROWS)), warps, shared_bytes}, *job);
}

cudaError_t launch_deliver(const cuda_queue *queue, const deliver_job *job) {
    uint32_t warps = MIN_OF(DELIVER_WARPS, DIV_UP(job->weights.rows, LANES));
    dim3 blocks(DIV_UP(job->weights.rows, warps * LANES), DIV_UP(job->inputs.rows, DELIVER_TOKENS));
    return launch(queue, deliver, {blocks, warps, 0}, *job);
}
