/* Causal attention over the cache.
 *
 * The queries that read one key head, of all of a sequence's tokens, are its "rows". A block takes some rows and one
 * slice of the context, which it passes through a ring of tiles in shared memory, from the last tile to the first. For
 * a prompt, each warp has rows of its own. For a few rows, the warps share them and deal each tile's positions.
 *
 * Where the rows alone would leave the device idle there are several slices, and the block that ends last merges them
 * in a fixed order. The grid never depends on the position, so that a graph can be replayed: spare blocks end at once.
 *
 * When decoding, this is the only kernel. It fetches the old positions before the previous kernel has ended, and then
 * turns the new key and adds it to both the cache and the first tile. */
#include "runtime/cuda/attention_rows.cuh"

#include <algorithm>

constexpr uint32_t MAX_ATTENTION_WARPS = 8, MAX_TILE_STAGES = 3, MAX_TILE_POSITIONS = 64;
constexpr uint32_t FEW_POSITIONS = 16, PROMPT_POSITIONS = 32; /* that a warp takes at once */

struct attention_plan {
    attention_job job;
    uint32_t group;          /* query heads for each key head */
    uint32_t position_warps; /* that share 16 rows */
    uint32_t block_rows, tile_positions, stages;
    uint32_t slices, longest_unsliced;
    uint32_t angles_at, heads_at, queries_at, ring_at, ring_end; /* in shared memory, after a flag */
};

struct block_work {
    uint32_t sequence, kv_head, position;
    uint32_t first_row, rows;
    uint32_t slices;     /* that are not empty */
    uint32_t begin, end; /* of this block's */
    bool appends;        /* the last of them is the token being decoded */
};

static DEVICE block_work find_work(const attention_plan &plan) {
    const attention_job &job = plan.job;
    block_work work = {blockIdx.y / job.kv_heads, blockIdx.y % job.kv_heads, job.batch->position, 0, 0, 0, 0, 0, false};
    work.first_row = (gridDim.z - 1 - blockIdx.z) * plan.block_rows; /* the last rows take longest, so they go first */
    work.rows = min(plan.block_rows, job.tokens * plan.group - work.first_row);
    uint32_t visible = work.position + (work.first_row + work.rows - 1) / plan.group + 1;
    uint32_t earliest_end = work.position + work.first_row / plan.group + 1;
    uint32_t hidden = earliest_end - min(earliest_end, job.window);
    uint32_t length = ROUND_UP(DIV_UP(visible - hidden, plan.slices), plan.tile_positions);
    if (visible - hidden <= plan.longest_unsliced) length = plan.longest_unsliced;
    work.slices = DIV_UP(visible - hidden, length);
    work.begin = hidden + blockIdx.x * length;
    work.end = min(work.begin + length, visible);
    work.appends = job.tokens == 1 && work.end == visible;
    return work;
}

/* Of a row of the block: its token among all sequences', and its query head. */
static DEVICE uint32_t token_of(const attention_plan &plan, const block_work &work, uint32_t row) {
    return work.sequence * plan.job.tokens + (work.first_row + row) / plan.group;
}

static DEVICE uint32_t head_of(const attention_plan &plan, const block_work &work, uint32_t row) {
    return work.kv_head * plan.group + (work.first_row + row) % plan.group;
}

/* A stage is a tile of keys and then one of values. */
template <typename Rows> static DEVICE uint8_t *stage_of(const attention_plan &plan, uint32_t stage) {
    return shared_memory() + plan.ring_at + stage * 2 * plan.tile_positions * Rows::PITCH;
}

/* Every call closes one group of copies, before the first tile too, so that await_tile() can count them. */
template <typename Rows>
static DEVICE void request_tile(const attention_plan &plan, const block_work &work, int32_t tile, uint32_t stage) {
    constexpr uint32_t SHARERS = 8;
    const attention_job &job = plan.job;
    uint32_t first = work.begin + (uint32_t)tile * plan.tile_positions;
    uint32_t count = tile < 0 ? 0 : min(plan.tile_positions, work.end - work.appends - first);
    uint32_t to_values = plan.tile_positions * Rows::PITCH, from_values = job.kv_heads * job.head_bytes;
    for (uint32_t p = threadIdx.x / SHARERS; p < count; p += blockDim.x / SHARERS) {
        const uint8_t *from = cached_head(job, work.sequence, first + p, work.kv_head);
        uint8_t *to = stage_of<Rows>(plan, stage) + p * Rows::PITCH;
#pragma unroll
        for (uint32_t i = 0; i < DIV_UP(Rows::PITCH, SHARERS * COPY_BYTES); i++) {
            uint32_t at = (i * SHARERS + threadIdx.x % SHARERS) * COPY_BYTES;
            if (at >= job.head_bytes) continue;
            copy_async(to + at, from + at);
            copy_async(to + to_values + at, from + from_values + at);
        }
    }
    commit_copies();
}

static DEVICE void await_tile(uint32_t stages) {
    static_assert(MAX_TILE_STAGES == 3, "the instruction takes its count as a constant");
    if (stages == 3)
        await_copies<2>();
    else if (stages == 2)
        await_copies<1>();
    else
        await_copies<0>();
}

/* When decoding: brings the block's queries, its key and its value to shared memory, and finishes them there. */
template <typename Cache, typename Rows>
static DEVICE void prepare_token(const attention_plan &plan, const block_work &work) {
    const attention_job &job = plan.job;
    auto heads = reinterpret_cast<float *>(shared_memory() + plan.heads_at);
    auto angles = reinterpret_cast<const float2 *>(shared_memory() + plan.angles_at);
    uint32_t count = work.rows + (work.appends ? 2 : 0);
    auto head_at = [&](uint32_t row) {
        return row < work.rows ? head_of(plan, work, row) : job.heads + (row - work.rows) * job.kv_heads + work.kv_head;
    };
    for (uint32_t row = warp_index(); row < count; row += warp_count()) {
        const float *from = projected_head(job, work.sequence, head_at(row));
        for (uint32_t i = lane_index(); i < job.head_size; i += LANES)
            copy_word_async(heads + row * job.head_size + i, from + i);
    }
    commit_copies();
    await_copies<0>();
    for (uint32_t row = warp_index(); row < count; row += warp_count()) {
        float *values = heads + row * job.head_size;
        __syncwarp();
        if (row <= work.rows) turn_head(job, row == work.rows, angles, values);
        if (row < work.rows) {
            for (uint32_t i = 2 * lane_index(); i < job.head_size; i += 2 * LANES)
                Rows::store_query_pair(shared_memory() + plan.queries_at + row * Rows::QUERY_PITCH, i, values[i],
                                       i + 1 < job.head_size ? values[i + 1] : 0);
            continue;
        }
        uint32_t place = (row - work.rows) * plan.tile_positions + (work.position - work.begin) % plan.tile_positions;
        uint8_t *in_tile = stage_of<Rows>(plan, 0) + place * Rows::PITCH;
        uint8_t *in_cache = cached_head(job, work.sequence, work.position, head_at(row) - job.heads);
        store_head<Cache>(job, values, in_tile);
        __syncwarp();
        for (uint32_t at = lane_index() * COPY_BYTES; work.first_row == 0 && at < job.head_bytes;
             at += LANES * COPY_BYTES)
            store(in_cache + at, load<uint4>(in_tile + at));
    }
}

/* For a prompt, whose queries are turned already. */
template <typename Rows> static DEVICE void load_queries(const attention_plan &plan, const block_work &work) {
    const attention_job &job = plan.job;
    for (uint32_t i = 2 * lane_index(); i < job.head_size; i += 2 * LANES) {
#pragma unroll 8
        for (uint32_t row = warp_index(); row < work.rows; row += warp_count()) {
            const float *query = projected_head(job, token_of(plan, work, row), head_of(plan, work, row));
            Rows::store_query_pair(shared_memory() + plan.queries_at + row * Rows::QUERY_PITCH, i, query[i],
                                   i + 1 < job.head_size ? query[i + 1] : 0);
        }
    }
}

/* Some partial results of each of the block's rows. */
struct partial_list {
    uint8_t *bytes;
    uint32_t count, stride; /* from one of a row's to the next */
};

/* By a whole block. Writes one partial result for each row to `merged`, or if that is null, the output. */
template <typename Rows>
static DEVICE void merge(const attention_plan &plan, const block_work &work, partial_list from, uint8_t *merged) {
    constexpr uint32_t STATE_AT = Rows::PARTIAL_BYTES - sizeof(softmax_state), QUADS = STATE_AT / sizeof(float4);
    const attention_job &job = plan.job;
    for (uint32_t i = threadIdx.x; i < work.rows * QUADS; i += blockDim.x) {
        uint32_t row = i / QUADS, element = i % QUADS * QUAD_COLUMNS;
        softmax_state all = {-INFINITY, 0};
        float sums[QUAD_COLUMNS] = {};
#pragma unroll 8
        for (uint32_t k = 0; k < from.count; k++) {
            const uint8_t *partial = from.bytes + k * from.stride + row * Rows::PARTIAL_BYTES;
            float2 state = load<float2>(partial + STATE_AT);
            float4 part = load<float4>(partial + element * sizeof(float));
            float peak = fmaxf(all.peak, state.x), fade = weight_below(all.peak, peak),
                  share = weight_below(state.x, peak);
            const float values[] = {part.x, part.y, part.z, part.w};
            all = {peak, all.weight * fade + state.y * share};
#pragma unroll
            for (uint32_t e = 0; e < QUAD_COLUMNS; e++)
                sums[e] = sums[e] * fade + values[e] * share;
        }
        if (merged) {
            uint8_t *to = merged + row * Rows::PARTIAL_BYTES;
            store(to + element * sizeof(float), float4{sums[0], sums[1], sums[2], sums[3]});
            if (element == 0) store(to + STATE_AT, float2{all.peak, all.weight});
            continue;
        }
        float *out =
            job.out + ((size_t)token_of(plan, work, row) * job.heads + head_of(plan, work, row)) * job.head_size;
        float inverse = 1 / all.weight;
#pragma unroll
        for (uint32_t e = 0; e < QUAD_COLUMNS; e++)
            if (element + e < job.head_size) out[element + e] = sums[e] * inverse;
    }
}

/* From the warps' partial results, which have taken the ring's place. */
template <typename Rows> static DEVICE void write_results(const attention_plan &plan, const block_work &work) {
    uint32_t stride = plan.block_rows * Rows::PARTIAL_BYTES, team = blockIdx.z * gridDim.y + blockIdx.y;
    const partial_list of_warps = {shared_memory() + plan.ring_at, plan.position_warps, stride};
    if (work.slices == 1) return merge<Rows>(plan, work, of_warps, nullptr);

    const partial_list of_slices = {static_cast<uint8_t *>(plan.job.scratch) + (size_t)team * plan.slices * stride,
                                    work.slices, stride};
    merge<Rows>(plan, work, of_warps, of_slices.bytes + blockIdx.x * stride);
    bool &is_last = *reinterpret_cast<bool *>(shared_memory());
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(plan.job.counters + team, work.slices - 1) == work.slices - 1;
        __threadfence();
    }
    __syncthreads();
    if (is_last) merge<Rows>(plan, work, of_slices, nullptr);
}

template <typename Cache, uint32_t SPANS, uint32_t POSITIONS>
static __global__ void __launch_bounds__(MAX_ATTENTION_WARPS *LANES,
                                         POSITIONS == PROMPT_POSITIONS && SPANS <= 2 ? 2 : 1)
    attend(KERNEL_ARGUMENT(attention_plan) plan) {
    using Rows = attention_rows<Cache, SPANS>;
    const attention_job &job = plan.job;
    const block_work work = find_work(plan);
    const bool decodes = job.tokens == 1;
    if (blockIdx.x >= work.slices) return;

    /* What no copy reaches must not be NaN, since it is multiplied by zero. */
    for (uint32_t at = plan.queries_at + threadIdx.x * COPY_BYTES; at < plan.ring_end; at += blockDim.x * COPY_BYTES)
        store(shared_memory() + at, uint4{});
    __syncthreads();
    if (!decodes) await_predecessor();
    int32_t tile = (int32_t)((work.end - 1 - work.begin) / plan.tile_positions);
    for (uint32_t stage = 0; stage < plan.stages; stage++)
        request_tile<Rows>(plan, work, tile - (int32_t)stage, stage);
    admit_successor();

    Rows rows;
    uint32_t first_row = warp_index() / plan.position_warps * WARP_ROWS;
#pragma unroll
    for (uint32_t r = 0; r < 2; r++) {
        uint32_t row = min(first_row + lane_index() / QUAD_LANES + r * WARP_ROWS / 2, work.rows - 1);
        rows.positions[r] = work.position + (work.first_row + row) / plan.group;
        rows.slopes[r] = job.slopes ? job.slopes[head_of(plan, work, row)] : 0;
    }
    if (decodes) {
        find_angles(job, work.position, reinterpret_cast<float2 *>(shared_memory() + plan.angles_at));
        __syncthreads();
        await_predecessor();
        prepare_token<Cache, Rows>(plan, work);
    } else
        load_queries<Rows>(plan, work);

    const uint8_t *queries = shared_memory() + plan.queries_at + first_row * Rows::QUERY_PITCH;
    uint32_t own_end = min(work.end, work.position + (work.first_row + first_row + WARP_ROWS - 1) / plan.group + 1);
    for (uint32_t stage = 0; tile >= 0; tile--, stage = stage + 1 == plan.stages ? 0 : stage + 1) {
        uint32_t first = work.begin + (uint32_t)tile * plan.tile_positions;
        const uint8_t *keys = stage_of<Rows>(plan, stage), *values = keys + plan.tile_positions * Rows::PITCH;
        await_tile(plan.stages);
        __syncthreads();
#pragma unroll 1
        for (uint32_t p = warp_index() % plan.position_warps * POSITIONS;
             p < plan.tile_positions && first + p < own_end && first_row < work.rows;
             p += plan.position_warps * POSITIONS)
            rows.template add<POSITIONS>(job, queries, keys + p * Rows::PITCH, values + p * Rows::PITCH, first + p);
        __syncthreads();
        request_tile<Rows>(plan, work, tile - (int32_t)plan.stages, stage);
    }
    uint32_t own_partials = warp_index() % plan.position_warps * plan.block_rows + first_row;
    rows.store_partials(shared_memory() + plan.ring_at + own_partials * Rows::PARTIAL_BYTES);
    __syncthreads();
    write_results<Rows>(plan, work);
}

struct attention_launch {
    attention_plan plan;
    launch_shape shape;
    size_t scratch_bytes;
    void (*kernel)(attention_plan);
};

/* Places things for the plan's rows, tile and stages. Returns the bytes that they take. */
template <typename Rows> static uint32_t place_in_shared_memory(attention_plan &plan) {
    const attention_job &job = plan.job;
    uint32_t heads = job.tokens == 1 ? MIN_OF(plan.block_rows, plan.group) + 2 : 0;
    plan.angles_at = COPY_BYTES;
    plan.heads_at = plan.angles_at + job.rope_pairs * (uint32_t)sizeof(float2);
    plan.queries_at = ROUND_UP(plan.heads_at + heads * job.head_size * (uint32_t)sizeof(float), COPY_BYTES);
    plan.ring_at = plan.queries_at + plan.block_rows * Rows::QUERY_PITCH;
    plan.ring_end = plan.ring_at + plan.stages * 2 * plan.tile_positions * Rows::PITCH;
    return MAX_OF(plan.ring_end, plan.ring_at + plan.position_warps * plan.block_rows * Rows::PARTIAL_BYTES);
}

/* Starts from the best shape for two blocks on a multiprocessor, and gives way until one block fits. */
template <typename Cache, uint32_t SPANS>
static attention_launch plan_with(const cuda_queue *queue, const attention_job &job) {
    using Rows = attention_rows<Cache, SPANS>;
    constexpr uint32_t FEW_ROWS = 4 * WARP_ROWS, UNSLICED_TILES = 6;
    constexpr uint32_t MANY_POSITIONS =
        Cache::SPLITS ? FEW_POSITIONS : PROMPT_POSITIONS; /* two terms take more registers */
    attention_plan plan = {};
    plan.job = job;
    plan.group = job.heads / job.kv_heads;
    uint32_t rows = job.tokens * plan.group;
    bool few = rows <= FEW_ROWS || job.tokens == 1;
    plan.block_rows = few ? WARP_ROWS : MAX_ATTENTION_WARPS * WARP_ROWS;
    plan.tile_positions = MAX_TILE_POSITIONS;
    plan.position_warps = few ? MAX_TILE_POSITIONS / FEW_POSITIONS : 1;
    plan.stages = MAX_TILE_STAGES;
    if (place_in_shared_memory<Rows>(plan) > queue->paired_shared_bytes) plan.stages = 2;
    while (place_in_shared_memory<Rows>(plan) > queue->shared_bytes) {
        if (plan.tile_positions > PROMPT_POSITIONS) {
            plan.tile_positions /= 2;
            plan.position_warps = DIV_UP(plan.position_warps, 2);
        } else if (plan.stages > 1)
            plan.stages--;
        else
            plan.block_rows /= 2;
    }

    uint32_t row_blocks = DIV_UP(rows, plan.block_rows), teams = row_blocks * job.kv_heads * job.sequences;
    uint32_t longest = MIN_OF(job.capacity, job.window + job.tokens);
    plan.longest_unsliced = tuned_or(queue->tuning.slice_tiles, UNSLICED_TILES) * plan.tile_positions;
    uint32_t most = longest <= plan.longest_unsliced
                        ? 1
                        : std::min<uint32_t>(DIV_UP(longest, plan.tile_positions), MAX_ATTENTION_SLICES);
    plan.slices = teams > queue->multiprocessors
                      ? 1
                      : std::min(tuned_or(queue->tuning.slices, queue->multiprocessors / teams), most);
    return {plan,
            {dim3(plan.slices, job.kv_heads * job.sequences, row_blocks),
             plan.block_rows / WARP_ROWS * plan.position_warps, place_in_shared_memory<Rows>(plan)},
            plan.slices == 1 ? 0 : (size_t)teams * plan.slices * plan.block_rows * Rows::PARTIAL_BYTES,
            few ? attend<Cache, SPANS, FEW_POSITIONS> : attend<Cache, SPANS, MANY_POSITIONS>};
}

template <typename Cache> static attention_launch plan_for(const cuda_queue *queue, const attention_job &job) {
    static_assert(MAX_HEAD_SIZE == 4 * SPAN);
    if (job.head_size <= SPAN) return plan_with<Cache, 1>(queue, job);
    return job.head_size <= 2 * SPAN ? plan_with<Cache, 2>(queue, job) : plan_with<Cache, 4>(queue, job);
}

static attention_launch plan_attention(const cuda_queue *queue, const attention_job &job) {
    switch (job.kind) {
    case CACHE_F16: return plan_for<f16_cache>(queue, job);
    case CACHE_F32: return plan_for<f32_cache>(queue, job);
    default: return plan_for<int8_cache>(queue, job);
    }
}

size_t attention_scratch_bytes(const cuda_queue *queue, const attention_job *job) {
    return plan_attention(queue, *job).scratch_bytes;
}

cudaError_t launch_attention(const cuda_queue *queue, const attention_job *job) {
    cudaError_t status = job->tokens == 1 ? cudaSuccess : launch_cache_append(queue, job);
    attention_launch chosen = plan_attention(queue, *job);
    return status == cudaSuccess ? launch(queue, chosen.kernel, chosen.shape, chosen.plan) : status;
}
