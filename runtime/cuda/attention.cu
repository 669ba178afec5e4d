/* Causal attention over the cache, in floats, with a running softmax.
 *
 * The queries that read one key head, of all tokens, are its "rows". A block takes some rows and one slice of the
 * context, and passes that slice through shared memory in tiles of 32 positions. A warp owns ROWS rows: one when
 * decoding, eight for a prompt. Where the rows alone would leave the device idle there are several slices, which a
 * second kernel merges. The grid depends on the cache's capacity and never on the position. */
#include "runtime/cuda/cache.cuh"

#include <algorithm>

constexpr uint32_t TILE_POSITIONS = LANES;
constexpr uint32_t MAX_ATTENTION_WARPS = 8, PROMPT_ROWS = 8;
constexpr uint32_t SPAN = 2 * LANES; /* elements of a head that a warp sums at once, two to a lane */
constexpr uint32_t MAX_SPANS = MAX_HEAD_SIZE / SPAN;

/* A partial result is a head's unnormalized sums, followed by these two. */
constexpr uint32_t PARTIAL_PEAK = 0, PARTIAL_WEIGHT = 1, PARTIAL_EXTRAS = 2;

struct attention_plan {
    attention_job job;
    uint32_t group; /* query heads for each key head */
    uint32_t slices;
    uint32_t pitch; /* bytes from one position of a tile to the next */
};

/* The softmax so far of one row. */
struct running_row {
    float peak;   /* the highest score */
    float weight; /* this lane's share of the sum of exp(score - peak) */
    float2 sums[MAX_SPANS];
};

/* Zero if `peak` stands for no score at all, where the difference could be NaN. */
static DEVICE float weight_below(float peak, float higher_peak) {
    return peak == -INFINITY ? 0 : expf(peak - higher_peak);
}

static DEVICE float *partial_of(const attention_plan &plan, size_t output_head, uint32_t slice) {
    return plan.job.partials + (output_head * plan.slices + slice) * (plan.job.head_size + PARTIAL_EXTRAS);
}

/* Starts to copy one head of the positions from `first` on, up to a tile of them or to `end`. */
static DEVICE void request_tile(const attention_plan &plan, uint32_t head, uint32_t first, uint32_t end,
                                uint8_t *tile) {
    constexpr uint32_t SHARERS = 8;
    for (uint32_t p = threadIdx.x / SHARERS; p < TILE_POSITIONS && first + p < end; p += blockDim.x / SHARERS) {
        const uint8_t *from = cached_head(plan.job, first + p, head);
        for (uint32_t i = threadIdx.x % SHARERS; i * COPY_BYTES < plan.job.head_bytes; i += SHARERS)
            copy_async(tile + p * plan.pitch + i * COPY_BYTES, from + i * COPY_BYTES);
    }
    commit_copies();
}

template <typename Cache, uint32_t ROWS>
static DEVICE void score_key(const attention_job &job, const uint8_t *key, const float *queries,
                             float (&scores)[ROWS]) {
    uint32_t padded_size = job.padded_head_size;
    for (uint32_t i = 0; i < padded_size; i += HEAD_ALIGNMENT) {
        float4 quads[2];
        Cache::load_eight(reinterpret_cast<const typename Cache::element *>(key) + i, quads);
#pragma unroll
        for (uint32_t r = 0; r < ROWS; r++) {
            const float *query = queries + r * padded_size + i;
            scores[r] += dot_quads(quads[1], load<float4>(query + 4), dot_quads(quads[0], load<float4>(query), 0));
        }
    }
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++)
        scores[r] *= head_scale<Cache>(job, key);
}

/* `age` is the query's position less the key's, which wraps round for a later key. */
static DEVICE float finish_score(const attention_job &job, float score, float slope, uint32_t age) {
    if (age >= job.window) return -INFINITY;
    return (job.score_cap > 0 ? soft_cap(job.score_cap, score) : score) - slope * (float)age;
}

/* Takes in a tile's scores, one from each lane, and returns the weight of this lane's position. */
static DEVICE float weigh(running_row &row, float score) {
    float peak = fmaxf(row.peak, warp_max(score));
    float fade = weight_below(row.peak, peak), weight = weight_below(score, peak);
    row.peak = peak;
    row.weight = row.weight * fade + weight;
#pragma unroll
    for (uint32_t s = 0; s < MAX_SPANS; s++)
        row.sums[s] = {row.sums[s].x * fade, row.sums[s].y * fade};
    return weight;
}

/* Aligned, so that a position's weights for all of a warp's rows are read together. */
template <uint32_t ROWS> struct alignas(ROWS % 4 ? 4 : 16) position_weights { float rows[ROWS]; };

template <typename Cache, uint32_t ROWS>
static DEVICE void add_values(const attention_plan &plan, const uint8_t *tile, uint32_t positions,
                              const position_weights<ROWS> *weights, running_row (&rows)[ROWS]) {
#pragma unroll
    for (uint32_t s = 0; s < MAX_SPANS; s++) {
        uint32_t element = s * SPAN + 2 * lane_index();
        if (element >= plan.job.head_size) break;
#pragma unroll 4
        for (uint32_t p = 0; p < positions; p++) {
            auto head = reinterpret_cast<const typename Cache::element *>(tile + p * plan.pitch);
            float2 value = Cache::load_two(head + element);
            float scale = head_scale<Cache>(plan.job, tile + p * plan.pitch);
            value = {value.x * scale, value.y * scale};
            position_weights<ROWS> weight = weights[p];
#pragma unroll
            for (uint32_t r = 0; r < ROWS; r++) {
                rows[r].sums[s].x += weight.rows[r] * value.x;
                rows[r].sums[s].y += weight.rows[r] * value.y;
            }
        }
    }
}

/* To the output if there is one slice, else to the slice's partial result. */
static DEVICE void write_row(const attention_plan &plan, const running_row &row, size_t output_head, uint32_t slice) {
    uint32_t size = plan.job.head_size;
    float weight = warp_sum(row.weight), factor = plan.slices == 1 ? 1 / weight : 1;
    float *to = plan.slices == 1 ? plan.job.out + output_head * size : partial_of(plan, output_head, slice);
#pragma unroll
    for (uint32_t s = 0; s < MAX_SPANS; s++) {
        uint32_t element = s * SPAN + 2 * lane_index();
        if (element < size) to[element] = row.sums[s].x * factor;
        if (element + 1 < size) to[element + 1] = row.sums[s].y * factor;
    }
    if (plan.slices > 1 && lane_index() == 0) {
        to[size + PARTIAL_PEAK] = row.peak;
        to[size + PARTIAL_WEIGHT] = weight;
    }
}

/* Shared memory holds a tile of keys, a tile of values, and then for each warp its weights and its queries. */
template <typename Cache, uint32_t ROWS>
static __global__ void __launch_bounds__(MAX_ATTENTION_WARPS *LANES, ROWS == 1 ? 3 : 1)
    attend(KERNEL_ARGUMENT(attention_plan) plan) {
    const attention_job &job = plan.job;
    uint32_t kv_head = blockIdx.y, slice = blockIdx.z, position = job.batch->position, size = job.padded_head_size;
    uint32_t all_rows = job.tokens * plan.group, block_rows = warp_count() * ROWS;
    uint32_t block_row = (gridDim.x - 1 - blockIdx.x) * block_rows; /* the last rows take longest, so they go first */
    uint32_t first_row = block_row + warp_index() * ROWS;
    bool has_rows = first_row < all_rows; /* a warp without any still helps to copy */

    uint32_t visible = position + (min(block_row + block_rows, all_rows) - 1) / plan.group + 1;
    uint32_t earliest_end = position + block_row / plan.group + 1,
             hidden = earliest_end - min(earliest_end, job.window);
    uint32_t slice_length = ROUND_UP(DIV_UP(visible - hidden, plan.slices), TILE_POSITIONS);
    uint32_t begin = hidden + slice * slice_length, end = min(begin + slice_length, visible);

    uint8_t *keys = shared_memory(), *values = keys + TILE_POSITIONS * plan.pitch;
    float *mine =
        reinterpret_cast<float *>(values + TILE_POSITIONS * plan.pitch) + warp_index() * ROWS * (TILE_POSITIONS + size);
    auto weights = reinterpret_cast<position_weights<ROWS> *>(mine);
    float *queries = mine + ROWS * TILE_POSITIONS;
    request_tile(plan, kv_head, begin, end, keys);

    running_row rows[ROWS];
    uint32_t own_positions[ROWS];
    float slopes[ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        uint32_t row = min(first_row + r, all_rows - 1), token = row / plan.group;
        uint32_t head = kv_head * plan.group + row % plan.group;
        const float *query = projected_head(job, token, head);
#pragma unroll 1
        for (uint32_t i = lane_index(); i < size; i += LANES)
            queries[r * size + i] = i < job.head_size ? query[i] * job.scale : 0;
        rows[r] = {-INFINITY, 0, {}};
        own_positions[r] = position + token;
        slopes[r] = job.slopes[head];
    }

    /* Each tile is copied while the other is in use. A barrier both publishes one and frees the other. */
    for (uint32_t first = begin; first < end; first += TILE_POSITIONS) {
        uint32_t positions = min(TILE_POSITIONS, end - first);
        await_copies<0>();
        __syncthreads();
        request_tile(plan, job.kv_heads + kv_head, first, end, values);
        if (has_rows) {
            float scores[ROWS] = {};
            if (lane_index() < positions) score_key<Cache>(job, keys + lane_index() * plan.pitch, queries, scores);
#pragma unroll
            for (uint32_t r = 0; r < ROWS; r++)
                weights[lane_index()].rows[r] =
                    weigh(rows[r], finish_score(job, scores[r], slopes[r], own_positions[r] - (first + lane_index())));
        }
        await_copies<0>();
        __syncthreads();
        request_tile(plan, kv_head, first + TILE_POSITIONS, end, keys);
        if (has_rows) add_values<Cache>(plan, values, positions, weights, rows);
    }

#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        uint32_t row = first_row + r;
        size_t output_head = (size_t)(row / plan.group) * job.heads + kv_head * plan.group + row % plan.group;
        if (row < all_rows) write_row(plan, rows[r], output_head, slice);
    }
}

/* A block for each head of each token, and a thread for each of its elements. */
static __global__ void merge_slices(KERNEL_ARGUMENT(attention_plan) plan) {
    uint32_t size = plan.job.head_size, output_head = blockIdx.x;
    float peak = -INFINITY, weight = 0, sum = 0;
    for (uint32_t slice = lane_index(); slice < plan.slices; slice += LANES)
        peak = fmaxf(peak, partial_of(plan, output_head, slice)[size + PARTIAL_PEAK]);
    peak = warp_max(peak);
    if (threadIdx.x >= size) return;
#pragma unroll 8
    for (uint32_t slice = 0; slice < plan.slices; slice++) {
        const float *partial = partial_of(plan, output_head, slice);
        float fade = weight_below(partial[size + PARTIAL_PEAK], peak);
        weight += fade * partial[size + PARTIAL_WEIGHT];
        sum += fade * partial[threadIdx.x];
    }
    plan.job.out[(size_t)output_head * size + threadIdx.x] = sum / weight;
}

struct attention_launch {
    attention_plan plan;
    launch_shape shape;
    void (*kernel)(attention_plan);
};

template <typename Cache, uint32_t ROWS>
static attention_launch plan_with(const cuda_queue *queue, const attention_job &job) {
    constexpr uint32_t MIN_WARPS = 4, WANTED_BLOCKS = 4; /* on each multiprocessor */
    uint32_t group = job.heads / job.kv_heads, row_warps = DIV_UP(job.tokens * group, ROWS);

    /* With an odd number of 16-byte pieces in the pitch, lanes that read a key each meet no bank conflict. */
    uint32_t pitch = job.head_bytes | COPY_BYTES;
    uint32_t tile_bytes = 2 * TILE_POSITIONS * pitch;
    uint32_t warp_bytes = ROWS * (TILE_POSITIONS + job.padded_head_size) * (uint32_t)sizeof(float);
    uint32_t warps = std::clamp(row_warps, MIN_WARPS, MAX_ATTENTION_WARPS);
    warps = MIN_OF(warps, (queue->shared_bytes - tile_bytes) / warp_bytes);

    uint32_t row_blocks = DIV_UP(row_warps, warps);
    uint32_t wanted = WANTED_BLOCKS * queue->multiprocessors / (row_blocks * job.kv_heads);
    uint32_t most = std::min<uint32_t>(MAX_ATTENTION_SLICES, DIV_UP(MIN_OF(job.capacity, job.window), TILE_POSITIONS));
    uint32_t slices = tuned_or(queue->tuning.slices, std::clamp(wanted, 1U, most));
    return {{job, group, slices, pitch},
            {dim3(row_blocks, job.kv_heads, slices), warps, tile_bytes + warps * warp_bytes},
            attend<Cache, ROWS>};
}

template <typename Cache> static attention_launch plan_for(const cuda_queue *queue, const attention_job &job) {
    bool few_rows = job.tokens * (job.heads / job.kv_heads) <= 2 * MAX_ATTENTION_WARPS;
    return few_rows ? plan_with<Cache, 1>(queue, job) : plan_with<Cache, PROMPT_ROWS>(queue, job);
}

static attention_launch plan_attention(const cuda_queue *queue, const attention_job &job) {
    switch (job.kind) {
    case CACHE_F16: return plan_for<f16_cache>(queue, job);
    case CACHE_F32: return plan_for<f32_cache>(queue, job);
    default: return plan_for<int8_cache>(queue, job);
    }
}

size_t attention_partial_bytes(const cuda_queue *queue, const attention_job *job) {
    size_t slices = plan_attention(queue, *job).plan.slices;
    return slices == 1 ? 0 : slices * job->tokens * job->heads * (job->head_size + PARTIAL_EXTRAS) * sizeof(float);
}

cudaError_t launch_attention(const cuda_queue *queue, const attention_job *job) {
    attention_launch chosen = plan_attention(queue, *job);
    cudaError_t status = launch(queue, chosen.kernel, chosen.shape, chosen.plan);
    if (status != cudaSuccess || chosen.plan.slices == 1) return status;
    return launch(queue, merge_slices, {dim3(job->tokens * job->heads), DIV_UP(job->head_size, LANES), 0}, chosen.plan);
}
