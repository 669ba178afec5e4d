/* A projection in one kernel: norm, product with the packed weights, bias, and the output's mode.
 *
 * A block takes one or two panels (a gate's and its partner's, or neighbours) and up to eight tokens. Its warps deal
 * the columns among them in steps of 128 and meet only at the end, to add their sums in a fixed order. Each warp
 * streams its steps of weights through a ring in shared memory; those copies depend on no earlier kernel.
 *
 * Tensor cores multiply the unscaled levels, 16 rows at a time, by the inputs. An input is two bf16 terms in
 * neighbouring columns of the second operand, so it keeps 16 bits and cannot overflow. Scales and offsets are applied
 * to the float sums, once a group. */
#include "runtime/cuda/matrix.cuh"
#include "runtime/cuda/projection.cuh"
#include "runtime/cuda/rotation.cuh"

#include <algorithm>

constexpr uint32_t STEP_BLOCKS = SWEEP_COLUMNS / BLOCK_COLUMNS;
constexpr uint32_t MAX_TOKENS = 8; /* of a block */
constexpr uint32_t MMA_TOKENS = 4; /* in the eight columns of one mma */

/* One term of one token, for a step. The padding puts a token's two terms on different banks. */
constexpr uint32_t BLOCK_TERM_BYTES = BLOCK_COLUMNS * sizeof(uint16_t);
constexpr uint32_t TERM_BYTES = (STEP_BLOCKS + 1) * BLOCK_TERM_BYTES;

/* A kernel is compiled for a format. A fixed one is an encoding that all parts share, group size included. */
template <typename Codec, scale_kind KIND> struct fixed_format {
    using codec = Codec;
    static constexpr bool FIXED = true, OFFSETS = KIND == SCALES_BF16_OFFSET || KIND == SCALES_BF16_SHIFT;
    /* Four blocks would not fit the registers with two terms, nor with two planes and a look-up. */
    static constexpr bool UNROLLED = Codec::TERMS == 1 && !(Codec::CODES == CODES_CODEBOOK && Codec::BITS % 2);
    static constexpr scale_kind SCALES = KIND;
};

/* This one looks up each panel's encoding as it goes. */
struct any_format {
    static constexpr bool FIXED = false, OFFSETS = true, UNROLLED = false;
};

struct fused_plan {
    projection_job job;
    uint32_t token_groups;                  /* neighbouring blocks, which share their weights through L2 */
    uint32_t panels;                        /* of a block */
    uint32_t first_tiles[MAX_LINEAR_PARTS]; /* a tile is a block's panels; they are counted through all parts */
    uint32_t steps, stages;
    uint32_t code_bytes, slot_bytes; /* a slot of the ring holds one step of one panel: codes, then scales */
    bool norm_last;                  /* the norm is a gain and a factor, and the factor is applied to the sums */
};

/* Shared memory holds one of these for each warp, then each warp's ring. */
template <uint32_t TOKENS> struct alignas(COPY_BYTES) warp_memory {
    uint8_t terms[2 * TOKENS][TERM_BYTES];
    uint32_t tables[MAX_FUSED_PANELS][MAX_CODEBOOK_ENTRIES];
    float sums[MAX_FUSED_PANELS][TOKENS][PANEL_ROWS];
    float squares[TOKENS];
    row_moments moments[TOKENS]; /* only the first warp's are used */
};

struct panel_work {
    uint32_t part, first_row;
    const uint8_t *data;
};

struct block_work {
    uint32_t first_token, tokens, panels;
    panel_work panel[MAX_FUSED_PANELS];
};

template <uint32_t TOKENS> static DEVICE block_work find_work(const fused_plan &plan) {
    const projection_job &job = plan.job;
    uint32_t tile = TOKENS == 1 ? blockIdx.x : blockIdx.x / plan.token_groups;
    uint32_t first_token = TOKENS == 1 ? 0 : blockIdx.x % plan.token_groups * TOKENS;
    uint32_t tokens = TOKENS == 1 ? 1 : min(TOKENS, job.in.tokens - first_token);
    auto panel_at = [&](uint32_t part, uint32_t panel) {
        return panel_work{part, panel * PANEL_ROWS, panel_of(job.parts[part].weight, panel * PANEL_ROWS)};
    };
    if (job.out.mode == OUTPUT_GATE) return {first_token, tokens, 2, {panel_at(0, tile), panel_at(1, tile)}};

    uint32_t part = 0;
    while (part + 1 < job.count && tile >= plan.first_tiles[part + 1])
        part++;
    uint32_t panel = (tile - plan.first_tiles[part]) * plan.panels;
    uint32_t panels = min(plan.panels, job.parts[part].weight.layout.panels - panel);
    return {first_token, tokens, panels, {panel_at(part, panel), panel_at(part, panel + panels - 1)}};
}

/* A matrix whose panels are laid out as this one is. Naming the first part lets two panels share their arithmetic. */
template <typename Format> static DEVICE const device_matrix &laid_out_as(const fused_plan &plan, panel_work work) {
    return plan.job.parts[Format::FIXED ? 0 : work.part].weight;
}

/* What one step covers of a row. */
struct step_extent {
    uint32_t first_block, blocks, first_group, groups;
};

static DEVICE step_extent extent_of(const device_matrix &matrix, uint32_t step) {
    uint32_t first = step * STEP_BLOCKS, blocks = min(STEP_BLOCKS, matrix.layout.blocks - first);
    uint32_t first_group = group_of(matrix, first);
    return {first, blocks, first_group, group_of(matrix, first + blocks - 1) - first_group + 1};
}

/* Starts to copy one step of a panel into a slot. */
template <typename Format>
static DEVICE void request_step(const fused_plan &plan, panel_work work, uint32_t step, uint8_t *slot) {
    const matrix_layout &layout = laid_out_as<Format>(plan, work).layout;
    step_extent extent = extent_of(laid_out_as<Format>(plan, work), step);
    uint32_t block_bytes = layout.block_bytes, mine = lane_index() * COPY_BYTES;
    if constexpr (Format::FIXED) block_bytes = Format::codec::BITS * LINE_BYTES;

    const uint8_t *codes = work.data + ((uint32_t)layout.scale_bytes + extent.first_block * block_bytes + mine);
    for (uint32_t done = 0; done < STEP_BLOCKS * block_bytes; done += LANES * COPY_BYTES)
        if (done + mine < extent.blocks * block_bytes) copy_async(slot + mine + done, codes + done);
    if (mine < extent.groups * layout.group_bytes)
        copy_async(slot + plan.code_bytes + mine, work.data + (extent.first_group * layout.group_bytes + mine));
}

/* Every call closes one group of copies, past the last step too, so that await_stage() can count them. */
template <typename Format>
static DEVICE void request_stage(const fused_plan &plan, const block_work &work, uint32_t step, uint8_t *stage) {
    if (step < plan.steps) {
        request_step<Format>(plan, work.panel[0], step, stage);
        if (work.panels == 2) request_step<Format>(plan, work.panel[1], step, stage + plan.slot_bytes);
    }
    commit_copies();
}

static DEVICE void await_stage(uint32_t stages) {
    static_assert(MAX_FUSED_STAGES == 4, "the instruction takes its count as a constant");
    if (stages == 2)
        await_copies<1>();
    else if (stages == 3)
        await_copies<2>();
    else if (stages == 4)
        await_copies<3>();
    else
        await_copies<0>();
}

template <uint32_t TOKENS>
static DEVICE void split_tables(const fused_plan &plan, const block_work &work, warp_memory<TOKENS> &memory) {
#pragma unroll
    for (uint32_t p = 0; p < MAX_FUSED_PANELS; p++) {
        const device_matrix &matrix = plan.job.parts[work.panel[p].part].weight;
        const encoding &stored = matrix.layout.encoding;
        if ((stored.codes == CODES_TABLE || stored.codes == CODES_CODEBOOK) && lane_index() >> stored.bits == 0)
            memory.tables[p][lane_index()] = split_level(table_of(matrix)[lane_index()]);
    }
}

/* Norms and rotates one step of the inputs and leaves their terms in shared memory. */
template <uint32_t TOKENS>
static DEVICE void split_inputs(const fused_plan &plan, const block_work &work, uint32_t step,
                                const row_moments *moments, warp_memory<TOKENS> &memory, float (&squares)[TOKENS]) {
    const projection_input &in = plan.job.in;
    uint32_t column = step * SWEEP_COLUMNS + lane_index() * QUAD_COLUMNS;
    float4 quads[TOKENS], gain = plan.norm_last ? load_quad(in, in.gain, column) : float4{1, 1, 1, 1};
#pragma unroll
    for (uint32_t t = 0; t < TOKENS; t++)
        quads[t] = load_quad(in, input_row(in, work.first_token + min(t, work.tokens - 1)), column);
#pragma unroll
    for (uint32_t t = 0; t < TOKENS; t++) {
        if (t >= work.tokens) break;
        squares[t] = dot_quads(quads[t], quads[t], squares[t]);
        float4 x = in.gain && !plan.norm_last ? normalize_quad(in, quads[t], moments[t], column)
                                              : multiply_quads(quads[t], gain);
        float values[] = {x.x, x.y, x.z, x.w};
        if (in.rotates) rotate_columns(values, column, in.columns);
        term_pairs first = split(values[0], values[1]), second = split(values[2], values[3]);
        store(memory.terms[2 * t] + lane_index() * sizeof(uint2), uint2{first.high, second.high});
        store(memory.terms[2 * t + 1] + lane_index() * sizeof(uint2), uint2{first.low, second.low});
    }
}

/* A lane's part of the sums over some blocks of one group, for each mma's worth of tokens. */
template <uint32_t MMAS> struct group_sums {
    float levels[MMAS][4]; /* of level * input */
    float inputs[MMAS][4]; /* of the inputs alone, which the offset multiplies */
};

/* Where a lane finds its operands for the first block of a step. */
template <uint32_t MMAS> struct step_operands {
    const uint8_t *codes;
    const uint32_t *table;
    const uint8_t *terms[MMAS];
};

template <typename Codec, bool OFFSETS, uint32_t MMAS>
static DEVICE void multiply_block(const step_operands<MMAS> &from, uint32_t block, group_sums<MMAS> &sums) {
    auto octets = Codec::fetch(from.codes + block * Codec::BITS * LINE_BYTES, lane_place());
    uint4 inputs[MMAS];
#pragma unroll
    for (uint32_t m = 0; m < MMAS; m++)
        inputs[m] = load<uint4>(from.terms[m] + block * BLOCK_TERM_BYTES);
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t high[4], low[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            term_pairs terms = Codec::terms(octets.rows[i % 2], 2 * half + i / 2, from.table);
            high[i] = terms.high;
            low[i] = terms.low;
        }
#pragma unroll
        for (uint32_t m = 0; m < MMAS; m++) {
            uint32_t b0 = half ? inputs[m].z : inputs[m].x, b1 = half ? inputs[m].w : inputs[m].y;
            mma_bf16(sums.levels[m], high, b0, b1);
            if (Codec::TERMS == 2) mma_bf16(sums.levels[m], low, b0, b1);
            if (OFFSETS) mma_bf16(sums.inputs[m], {BF16_ONES, BF16_ONES, BF16_ONES, BF16_ONES}, b0, b1);
        }
    }
}

/* Adds some blocks of one group to the lane's totals: those of its two rows, for token lane % 4 of each mma. */
template <typename Format, uint32_t MMAS, typename Multiply>
static DEVICE void add_group(const fused_plan &plan, panel_work work, uint32_t group, const uint8_t *scales,
                             float (&totals)[MMAS][2], Multiply multiply) {
    const device_matrix &matrix = plan.job.parts[work.part].weight;
    scale_kind kind = matrix.layout.encoding.scales;
    if constexpr (Format::FIXED) kind = Format::SCALES;
    scale_pair scaling = scales_of(matrix, kind, scales, work.first_row + lane_place().row, group);
    group_sums<MMAS> sums = {};
    multiply(sums);
#pragma unroll
    for (uint32_t m = 0; m < MMAS; m++) {
        for (uint32_t r = 0; r < 2; r++) {
            totals[m][r] += scaling.scales[r] * (sums.levels[m][2 * r] + sums.levels[m][2 * r + 1]);
            if (Format::OFFSETS) totals[m][r] += scaling.offsets[r] * (sums.inputs[m][0] + sums.inputs[m][1]);
        }
    }
}

template <typename Format, uint32_t MMAS>
static DEVICE void multiply_step(const fused_plan &plan, panel_work work, uint32_t step,
                                 const step_operands<MMAS> &from, float (&totals)[MMAS][2]) {
    const matrix_layout &layout = laid_out_as<Format>(plan, work).layout;
    step_extent extent = extent_of(laid_out_as<Format>(plan, work), step);
    const uint8_t *scales = from.codes + plan.code_bytes;
    if constexpr (Format::UNROLLED) {
        if (extent.groups == 1 && extent.blocks == STEP_BLOCKS) {
            return add_group<Format>(plan, work, extent.first_group, scales, totals, [&](group_sums<MMAS> &sums) {
#pragma unroll
                for (uint32_t block = 0; block < STEP_BLOCKS; block++)
                    multiply_block<typename Format::codec, Format::OFFSETS>(from, block, sums);
            });
        }
    }
#pragma unroll 1
    for (uint32_t block = 0, group = extent.first_group; block < extent.blocks; group++, scales += layout.group_bytes) {
        uint32_t end = min(extent.blocks, (group + 1) * layout.group_blocks - extent.first_block);
        add_group<Format>(plan, work, group, scales, totals, [&](group_sums<MMAS> &sums) {
            auto one_by_one = [&](auto codec) {
#pragma unroll 1
                for (; block < end; block++)
                    multiply_block<decltype(codec), Format::OFFSETS>(from, block, sums);
            };
            if constexpr (Format::FIXED)
                one_by_one(typename Format::codec());
            else
                with_codec(layout.encoding, one_by_one);
        });
    }
}

/* One row's result for one token, from all warps' sums. */
template <uint32_t TOKENS>
static DEVICE float gather(const fused_plan &plan, const warp_memory<TOKENS> *warps, panel_work work, uint32_t panel,
                           uint32_t token, uint32_t row) {
    float y = 0, squares = 0;
#pragma unroll 4
    for (uint32_t w = 0; w < warp_count(); w++) {
        y += warps[w].sums[panel][token][row];
        squares += warps[w].squares[token];
    }
    if (plan.norm_last) y *= norm_factor(plan.job.in, squares);
    const float *bias = plan.job.parts[work.part].bias;
    return bias ? y + bias[work.first_row + row] : y;
}

template <uint32_t TOKENS>
static DEVICE void write_outputs(const fused_plan &plan, const block_work &work, const warp_memory<TOKENS> *warps) {
    const projection_output &out = plan.job.out;
    bool gated = out.mode == OUTPUT_GATE;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < work.tokens * MAX_FUSED_PANELS * PANEL_ROWS; i += blockDim.x) {
        uint32_t row = i % PANEL_ROWS, p = i / PANEL_ROWS % MAX_FUSED_PANELS, token = i / PANEL_ROWS / MAX_FUSED_PANELS;
        panel_work panel = p ? work.panel[1] : work.panel[0];
        const projection_part &part = plan.job.parts[panel.part];
        if (p >= work.panels || (gated && p == 0) || panel.first_row + row >= part.weight.layout.rows) continue;

        float *to =
            out.rows + (size_t)(work.first_token + token) * out.width + part.first_output + panel.first_row + row;
        float earlier = gated ? gather(plan, warps, work.panel[0], 0, token, row) : out.mode == OUTPUT_ADD ? *to : 0;
        *to = combine(out, earlier, gather(plan, warps, panel, p, token, row));
    }
}

template <typename Format, uint32_t TOKENS>
static __global__ void __launch_bounds__(MAX_FUSED_WARPS *LANES, TOKENS == 1 ? 2 : 1)
    fused_projection(KERNEL_ARGUMENT(fused_plan) plan) {
    constexpr uint32_t MMAS = DIV_UP(TOKENS, MMA_TOKENS);
    const projection_input &in = plan.job.in;
    const block_work work = find_work<TOKENS>(plan);
    auto warps = reinterpret_cast<warp_memory<TOKENS> *>(shared_memory());
    warp_memory<TOKENS> &memory = warps[warp_index()];
    uint32_t stage_bytes = plan.panels * plan.slot_bytes;
    uint8_t *ring = reinterpret_cast<uint8_t *>(warps + warp_count()) + warp_index() * plan.stages * stage_bytes;

#pragma unroll 1
    for (uint32_t stage = 0; stage < plan.stages; stage++)
        request_stage<Format>(plan, work, warp_index() + stage * warp_count(), ring + stage * stage_bytes);
    split_tables(plan, work, memory);

    /* Only from here on does the kernel read what its predecessor wrote. */
    if (in.gain && !plan.norm_last) {
        for (uint32_t t = warp_index(); t < work.tokens; t += warp_count()) {
            row_moments moments = measure_row(in, input_row(in, work.first_token + t));
            if (lane_index() == 0) warps[0].moments[t] = moments;
        }
        __syncthreads();
    }

    /* Column lane / 4 of each mma is one term of one token. The spare columns repeat the last, and are dropped. */
    step_operands<MMAS> from;
#pragma unroll
    for (uint32_t m = 0; m < MMAS; m++) {
        uint32_t term = min(m * 2 * MMA_TOKENS + lane_index() / BLOCK_OCTETS, 2 * work.tokens - 1);
        from.terms[m] = memory.terms[term] + lane_place().octet * sizeof(uint4);
    }

    float totals[MAX_FUSED_PANELS][MMAS][2] = {}, squares[TOKENS] = {};
#pragma unroll 1
    for (uint32_t step = warp_index(), stage = 0; step < plan.steps; step += warp_count()) {
        uint8_t *slots = ring + stage * stage_bytes;
        split_inputs(plan, work, step, warps[0].moments, memory, squares);
        await_stage(plan.stages);
        __syncwarp();
#pragma unroll
        for (uint32_t p = 0; p < MAX_FUSED_PANELS; p++) {
            from.codes = slots + p * plan.slot_bytes;
            from.table = memory.tables[p];
            if (p == 0 || work.panels == 2) multiply_step<Format>(plan, work.panel[p], step, from, totals[p]);
        }
        __syncwarp();
        request_stage<Format>(plan, work, step + plan.stages * warp_count(), slots);
        stage = stage + 1 == plan.stages ? 0 : stage + 1;
    }

#pragma unroll
    for (uint32_t t = 0; t < TOKENS; t++) {
        float sum = plan.norm_last ? warp_sum(squares[t]) : 0;
        if (lane_index() == 0) memory.squares[t] = sum;
    }
#pragma unroll
    for (uint32_t m = 0; m < MMAS; m++) {
        uint32_t token = m * MMA_TOKENS + lane_index() % MMA_TOKENS;
        for (uint32_t p = 0; p < MAX_FUSED_PANELS; p++)
            if (token < TOKENS)
                store(&memory.sums[p][token][lane_place().row], float2{totals[p][m][0], totals[p][m][1]});
    }
    __syncthreads();
    write_outputs(plan, work, warps);
}

using fused_kernel = void (*)(fused_plan);

template <typename Format> static bool has_format(const projection_job &job) {
    return std::all_of(job.parts, job.parts + job.count, [&](const projection_part &part) {
        const encoding &stored = part.weight.layout.encoding;
        return stored.codes == Format::codec::CODES && stored.bits == Format::codec::BITS &&
               stored.scales == Format::SCALES && stored.group == job.parts[0].weight.layout.encoding.group;
    });
}

template <uint32_t TOKENS, typename... Formats> static fused_kernel first_matching(const projection_job &job) {
    const fused_kernel kernels[] = {fused_projection<Formats, TOKENS>..., fused_projection<any_format, TOKENS>};
    const bool matches[] = {has_format<Formats>(job)..., true};
    return kernels[std::find(matches, matches + COUNT_OF(matches), true) - matches];
}

/* The encodings that qpack's schemes write. Each entry costs two kernels for every target. */
template <uint32_t TOKENS> static fused_kernel choose_kernel(const projection_job &job) {
    return first_matching<
        TOKENS, fixed_format<uniform_codec<4>, SCALES_BF16_OFFSET>, fixed_format<uniform_codec<6>, SCALES_BF16_OFFSET>,
        fixed_format<uniform_codec<8>, SCALES_BF16_OFFSET>, fixed_format<uniform_codec<8>, SCALES_BF16>,
        fixed_format<codebook_codec<3>, SCALES_BF16_SHIFT>, fixed_format<codebook_codec<4>, SCALES_BF16_SHIFT>,
        fixed_format<codebook_codec<5>, SCALES_BF16_SHIFT>, fixed_format<uniform_codec<6>, SCALES_BF16_SHIFT>,
        fixed_format<table_codec, SCALES_NESTED>, fixed_format<float_codec<CODES_BF16>, SCALES_NONE>>(job);
}

/* Returns the number of tiles. Two panels share the work on the inputs, which pays as long as every multiprocessor
 * still gets two blocks. */
static uint32_t plan_tiles(const cuda_queue *queue, fused_plan &plan) {
    const projection_job &job = plan.job;
    if (job.out.mode == OUTPUT_GATE) {
        plan.panels = 2;
        return job.parts[0].weight.layout.panels;
    }
    plan.panels = tuned_or(queue->tuning.panels, job.out.width / PANEL_ROWS >= 4 * queue->multiprocessors ? 2 : 1);
    uint32_t tiles = 0;
    for (uint32_t i = 0; i < job.count; i++) {
        plan.first_tiles[i] = tiles;
        tiles += DIV_UP(job.parts[i].weight.layout.panels, plan.panels);
    }
    return tiles;
}

static void plan_slots(fused_plan &plan) {
    uint32_t scale_bytes = 0;
    for (uint32_t i = 0; i < plan.job.count; i++) {
        const matrix_layout &layout = plan.job.parts[i].weight.layout;
        uint32_t groups = layout.groups == 1 || layout.group_blocks % STEP_BLOCKS == 0 ? 1 : STEP_BLOCKS;
        scale_bytes = MAX_OF(scale_bytes, groups * layout.group_bytes);
        plan.code_bytes = MAX_OF(plan.code_bytes, STEP_BLOCKS * layout.block_bytes);
    }
    plan.slot_bytes = plan.code_bytes + scale_bytes;
}

/* Aims at 32 warps on every multiprocessor, with two steps each requested: 64 KB or more of 4-bit weights. The number
 * of tokens has no say, so a token's sums are added in the same order in a batch of any size. */
static uint32_t plan_warps(const cuda_queue *queue, fused_plan &plan, uint32_t tiles) {
    constexpr uint32_t WANTED_WARPS = 32, MIN_WARPS = 4;
    uint32_t wanted = std::clamp<uint32_t>(WANTED_WARPS * queue->multiprocessors / tiles, MIN_WARPS, MAX_FUSED_WARPS);
    uint32_t warps = tuned_or(queue->tuning.warps, wanted);
    plan.stages = tuned_or(queue->tuning.stages, 2);
    size_t warp_bytes = sizeof(warp_memory<MAX_TOKENS>) + plan.stages * plan.panels * plan.slot_bytes;
    warps = MIN_OF(warps, (uint32_t)(queue->shared_bytes / warp_bytes));

    uint32_t steps_each = DIV_UP(plan.steps, warps);
    plan.stages = MIN_OF(plan.stages, steps_each);
    return DIV_UP(plan.steps, steps_each);
}

template <uint32_t TOKENS> static cudaError_t launch_for(const cuda_queue *queue, const projection_job &job) {
    fused_plan plan = {};
    plan.job = job;
    plan.token_groups = DIV_UP(job.in.tokens, TOKENS);
    plan.steps = DIV_UP(job.in.columns, SWEEP_COLUMNS);
    plan.norm_last = job.in.gain && !job.in.bias && job.in.norm == NORM_RMS;
    plan_slots(plan);
    uint32_t tiles = plan_tiles(queue, plan), warps = plan_warps(queue, plan, tiles);
    uint32_t warp_bytes = (uint32_t)sizeof(warp_memory<TOKENS>) + plan.stages * plan.panels * plan.slot_bytes;
    return launch(queue, choose_kernel<TOKENS>(job), {dim3(tiles * plan.token_groups), warps, warps * warp_bytes},
                  plan);
}

cudaError_t launch_fused_projection(const cuda_queue *queue, const projection_job *job) {
    return job->in.tokens == 1 ? launch_for<1>(queue, *job) : launch_for<MAX_TOKENS>(queue, *job);
}
