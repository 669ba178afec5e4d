/* Embedding: a thread decodes one octet of a token's row, and of its position's. */
#include "runtime/cuda/matrix.cuh"
#include "runtime/cuda/rotation.cuh"

constexpr uint32_t EMBED_WARPS = 4;

static DEVICE void add_row(float (&sums)[OCTET_COLUMNS], const device_matrix &table, uint32_t row, uint32_t column,
                           float scale) {
    if (!table.data) return;
    octet_values pair = column < table.layout.columns ? decode_octets(table, row & ~1U, column) : octet_values{};
    float values[OCTET_COLUMNS];
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
        values[i] = row % 2 ? pair.rows[1][i] : pair.rows[0][i];
    if (table.layout.encoding.rotated) unrotate_columns(values, column, table.layout.columns);
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
        sums[i] += scale * values[i];
}

static __global__ void embed(KERNEL_ARGUMENT(embed_job) job) {
    uint32_t token = blockIdx.y, width = job.width;
    uint32_t column = (blockIdx.x * blockDim.x + threadIdx.x) * OCTET_COLUMNS;
    float sums[OCTET_COLUMNS] = {};
    admit_successor();
    add_row(sums, job.token_table, (uint32_t)job.batch->tokens[token], column, job.token_scale);
    add_row(sums, job.position_table, job.first_position_row + job.batch->position + token % job.tokens, column, 1);
    await_predecessor();
#pragma unroll
    for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
        if (column + i < width) job.out[(size_t)token * width + column + i] = sums[i];
}

cudaError_t launch_embed(const cuda_queue *queue, const embed_job *job) {
    uint32_t blocks = DIV_UP(job->width, EMBED_WARPS * LANES * OCTET_COLUMNS);
    return launch(queue, embed, {dim3(blocks, job->tokens * job->sequences), EMBED_WARPS, 0}, *job);
}

cudaError_t find_compiled_architecture(int *architecture) {
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, embed);
    *architecture = attributes.ptxVersion;
    return status;
}
