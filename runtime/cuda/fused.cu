/* A projection in one kernel: norm, product with the packed weights, bias, and the output's mode.
 *
 * A block takes some panels and up to eight tokens. It goes through the columns in chunks, and within a chunk through
 * its panels. Eight workers each keep one step of the chunk's inputs in registers, and multiply it by each panel.
 * A ninth warp, the carrier, streams the weights through a ring in shared memory, which it fills before the previous
 * kernel has ended. It also adds up the workers' results, in an order that depends on neither the grid nor the batch.
 */
#include "runtime/cuda/fused_inputs.cuh"

/* Counts through a block's stages of weights. */
struct ring_cursor {
    uint32_t chunk, panel, stage;

    DEVICE void advance(const fused_plan &plan, const block_work &work) {
        if (++panel == work.panels) {
            panel = 0;
            chunk++;
        }
        if (++stage == plan.stages) stage = 0;
    }
};

/* [tokens][PANEL_ROWS], as each worker's results in a stage are. */
static DEVICE float *totals_of(const fused_plan &plan, uint32_t panel) {
    return reinterpret_cast<float *>(shared_memory() + plan.totals_at) + panel * plan.tokens * PANEL_ROWS;
}

static DEVICE uint32_t workers_in(const fused_plan &plan, uint32_t chunk) {
    return min(WORKERS, plan.steps - chunk * WORKERS);
}

static DEVICE block_work find_work(const fused_plan &plan) {
    uint32_t first_token = blockIdx.x % plan.token_groups * plan.tokens;
    uint32_t first = blockIdx.x / plan.token_groups * plan.block_numbers;
    uint32_t numbers = min(plan.block_numbers, plan.all_numbers - first);
    return {first_token, min(plan.tokens, plan.job.in.tokens - first_token), first, numbers, numbers * plan.sharers};
}

/* A block takes its panels part by part. */
static DEVICE row_range panels_in(const fused_plan &plan, const block_work &work, uint32_t part) {
    uint32_t start = plan.first_numbers[part], panels = plan.job.parts[part].weight.layout.panels;
    auto within = [&](uint32_t number) { return min(number - min(number, start), panels); };
    return {within(work.first_number), within(work.first_number + work.numbers)};
}

static DEVICE panel_work find_panel(const fused_plan &plan, const block_work &work, uint32_t index) {
    const projection_job &job = plan.job;
    uint32_t part = 0;
    row_range panels = panels_in(plan, work, 0);
    for (; index >= panels.end - panels.first; panels = panels_in(plan, work, ++part))
        index -= panels.end - panels.first;
    const uint8_t *matrix = job.parts[part].weight.data;
    if (job.experts.choices)
        matrix = job.experts.matrices[job.experts.choices[work.first_token] * job.experts.stride + part];
    return {matrix, part, (panels.first + index) * PANEL_ROWS};
}

/* Calls visit(place in a stage, source, bytes) for each run of bytes in a chunk of a panel. */
template <typename Step, typename Visitor>
static DEVICE void for_each_run(const fused_plan &plan, const ring_cursor &at, Visitor visit) {
    const panel_work work = header().panels[at.panel];
    const device_matrix &matrix = plan.job.parts[work.part].weight;
    const matrix_layout &layout = matrix.layout;
    const uint8_t *panel = work.matrix + layout.prefix_bytes + work.first_row / PANEL_ROWS * layout.panel_bytes;
    uint32_t first = at.chunk * WORKERS * Step::BLOCKS, blocks = min(WORKERS * Step::BLOCKS, layout.blocks - first);
    visit(0, panel + layout.scale_bytes + first * layout.block_bytes, blocks * layout.block_bytes);
    if (!layout.group_bytes) return;
    uint32_t first_group = group_of(matrix, first), groups = group_of(matrix, first + blocks - 1) + 1 - first_group;
    visit(plan.stage.scales_at, panel + first_group * layout.group_bytes, groups * layout.group_bytes);
    if (layout.encoding.scales != SCALES_NESTED) return;
    const uint8_t *nested = work.matrix + layout.nested_offset;
    uint32_t start = nested_place(nested_run(layout, work.first_row, 0)) & ~(COPY_BYTES - 1);
    uint32_t end = nested_place(nested_run(layout, work.first_row + PANEL_ROWS - 1, layout.groups - 1) + 1);
    visit(plan.stage.nested_at, nested, NESTED_HEAD_BYTES);
    visit(plan.stage.nested_at + NESTED_HEAD_BYTES, nested + start, ROUND_UP(end, COPY_BYTES) - start);
}

static DEVICE uint8_t *stage_of(const fused_plan &plan, uint32_t stage) {
    return shared_memory() + plan.ring_at + stage * plan.stage_bytes;
}

/* By the carrier, which may use the stage's old partial results `meanwhile`. After the last request the memory is free
 * for the next kernel's. */
template <typename Step, typename Work>
static DEVICE void request_next(const fused_plan &plan, const block_work &work, ring_cursor &next, Work meanwhile) {
    if (next.chunk == plan.chunks) return meanwhile();
    uint64_t *barrier = &header().barriers[next.stage];
    uint8_t *stage = stage_of(plan, next.stage);
    for_each_run<Step>(plan, next, [&](uint32_t at, const uint8_t *from, uint32_t bytes) {
        deliver_bytes(barrier, stage + at, from, bytes);
    });
    meanwhile();
    __syncwarp();
    close_delivery(barrier);
    next.advance(plan, work);
    if (next.chunk == plan.chunks) admit_successor();
}

template <typename Step> static DEVICE ring_cursor fill_ring(const fused_plan &plan, const block_work &work) {
    if (lane_index() < work.panels) header().panels[lane_index()] = find_panel(plan, work, lane_index());
    prepare_deliveries(header().barriers, plan.stages);
    ring_cursor next = {};
#pragma unroll 1
    for (uint32_t stage = 0; stage < plan.stages; stage++)
        request_next<Step>(plan, work, next, [] {});
    ring_cursor later = next;
#pragma unroll 1
    for (uint32_t i = 0; i < plan.ahead && later.chunk < plan.chunks; i++, later.advance(plan, work))
        for_each_run<Step>(plan, later,
                           [](uint32_t, const uint8_t *from, uint32_t bytes) { prefetch_bytes(from, bytes); });
    return next;
}

/* By the workers. */
static DEVICE void load_constants(const fused_plan &plan, const block_work &work) {
    const projection_job &job = plan.job;
    for (uint32_t part = 0; part < job.count; part++)
        if (plan.fills_lookup[part])
            fill_lookup(shared_memory() + plan.lookups_at[part], job.parts[part].weight.layout, warp_index(), WORKERS);
    static_assert(MAX_FUSED_PANELS <= WORKERS * LANES / PANEL_ROWS, "a thread for each bias");
    uint32_t index = threadIdx.x / PANEL_ROWS;
    if (index >= work.panels) return;
    panel_work panel = find_panel(plan, work, index);
    const projection_part &part = job.parts[panel.part];
    uint32_t row = panel.first_row + threadIdx.x % PANEL_ROWS;
    header().biases[index][row % PANEL_ROWS] = part.bias && row < part.weight.layout.rows ? part.bias[row] : 0;
}

/* A worker's way round the ring. Its addresses are shared_address()es. */
struct worker_cursor {
    uint32_t base, stage, parity;
    uint32_t results_at; /* of the lane's first token, in a stage */
    block_place lane;
};

template <typename Step>
static DEVICE void multiply_part(const fused_plan &plan, uint32_t part, row_range panels, uint32_t step,
                                 const step_inputs &inputs, worker_cursor &at) {
    uint32_t chunk = step / WORKERS, reporters = workers_in(plan, chunk) + 1;
    const step_place place = {plan.stage, chunk * WORKERS * Step::BLOCKS, step % WORKERS * Step::BLOCKS,
                              shared_at(at.base + plan.lookups_at[part]), at.lane};
    Step::with_multiplier(plan.job.parts[part].weight, place, [&](auto multiply) {
#pragma unroll 1
        for (uint32_t panel = panels.first; panel < panels.end; panel++) {
            uint8_t *stage = shared_at(at.base + plan.ring_at + at.stage * plan.stage_bytes);
            await_delivery(&reinterpret_cast<block_header *>(shared_at(at.base))->barriers[at.stage], at.parity);
            step_results results = multiply(stage, panel * PANEL_ROWS, inputs);
#pragma unroll
            for (uint32_t i = 0; i < 2; i++)
                if (2 * at.lane.octet + i < plan.tokens)
                    store(stage + at.results_at + i * sizeof(float[PANEL_ROWS]),
                          float2{results.values[i], results.values[2 + i]});
            report_at(1 + at.stage, reporters);
            if (++at.stage == plan.stages) {
                at.stage = 0;
                at.parity ^= 1;
            }
        }
    });
}

template <typename Step, typename Source>
static DEVICE void multiply_all(const fused_plan &plan, const block_work &work) {
    uint32_t thread = kept(threadIdx.x), worker = thread / LANES;
    worker_cursor at = {kept(shared_address(shared_memory())), 0, 0, 0, place_of_lane(thread % LANES)};
    at.results_at =
        plan.partials_at + ((worker * plan.tokens + 2 * at.lane.octet) * PANEL_ROWS + at.lane.row) * FLOAT_BYTES;
    float *squares = &header().squares[worker][lane_index() / BLOCK_OCTETS];
    if (at.lane.octet == 0) *squares = 0;
    Source source;
    source.start(plan, work);
#pragma unroll 1
    for (uint32_t step = worker; step < plan.steps; step += WORKERS) {
        const narrowed_step &narrowed = source.take(plan, work, step);
        const step_inputs inputs = load_step_inputs(narrowed);
        if (at.lane.octet == 0) *squares += narrowed.squares;
#pragma unroll 1
        for (uint32_t part = 0; part < plan.job.count; part++) {
            row_range panels = panels_in(plan, work, part);
            if (panels.first < panels.end) multiply_part<Step>(plan, part, panels, step, inputs, at);
        }
        source.prepare(step + WORKERS);
    }
}

/* By the carrier, whose lanes take four rows each. */
static DEVICE void add_partials(const fused_plan &plan, const ring_cursor &at) {
    uint32_t mine = lane_index() * QUAD_COLUMNS, results = plan.tokens * PANEL_ROWS;
    if (mine >= results) return;
    auto partials = reinterpret_cast<const float *>(stage_of(plan, at.stage) + plan.partials_at);
    float4 total = at.chunk ? load<float4>(totals_of(plan, at.panel) + mine) : float4{};
#pragma unroll
    for (uint32_t worker = 0; worker < WORKERS; worker++) {
        float4 part = worker < workers_in(plan, at.chunk) ? load<float4>(partials + worker * results + mine) : float4{};
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    store(totals_of(plan, at.panel) + mine, total);
}

template <typename Step>
static DEVICE void carry_all(const fused_plan &plan, const block_work &work, ring_cursor next) {
#pragma unroll 1
    for (ring_cursor at = {}; at.chunk < plan.chunks; at.advance(plan, work)) {
        await_reports(1 + at.stage, workers_in(plan, at.chunk) + 1);
        request_next<Step>(plan, work, next, [&] { add_partials(plan, at); });
    }
    await_predecessor();
}

static DEVICE void write_outputs(const fused_plan &plan, const block_work &work) {
    const projection_job &job = plan.job;
    uint32_t outputs = work.numbers * PANEL_ROWS, gates = work.panels - work.numbers;
    for (uint32_t i = threadIdx.x; i < work.tokens * outputs; i += blockDim.x) {
        uint32_t token = work.tokens == 1 ? 0 : i / outputs, row = i % PANEL_ROWS;
        uint32_t index = (i - token * outputs) / PANEL_ROWS + gates;
        const panel_work panel = header().panels[index];
        const projection_part &part = job.parts[panel.part];
        if (panel.first_row + row >= part.weight.layout.rows) continue;

        float squares = 0;
#pragma unroll
        for (uint32_t worker = 0; worker < WORKERS; worker++)
            squares += header().squares[worker][token];
        float factor = job.in.factor_last ? norm_factor(job.in, squares) : 1;
        auto result = [&](uint32_t of) {
            return fmaf(totals_of(plan, of)[token * PANEL_ROWS + row], factor, header().biases[of][row]);
        };
        float *to = job.out.rows + (size_t)(work.first_token + token) * job.out.width + part.first_output +
                    panel.first_row + row;
        if (job.out.mode == OUTPUT_ADD)
            atomicAdd(to, result(index)); /* nobody else adds there, but this need not wait for the old value */
        else if (gates)
            *to = combine(job.out, result(index - gates), result(index));
        else
            *to = combine(job.out, job.out.mode == OUTPUT_GATE ? *to : 0, result(index));
    }
}

template <typename Step, template <typename> typename Source>
static __global__ void __launch_bounds__((WORKERS + 1) * LANES, 2) fused_projection(KERNEL_ARGUMENT(fused_plan) plan) {
    const block_work work = find_work(plan);
    const bool carries = warp_index() == CARRIER;
    if (plan.job.experts.choices) await_predecessor(); /* which chose them */
    if (plan.early) admit_successor();
    ring_cursor next = {};
    if (carries)
        next = fill_ring<Step>(plan, work);
    else
        load_constants(plan, work);
    __syncthreads();

    if (carries)
        carry_all<Step>(plan, work, next);
    else
        multiply_all<Step, Source<Step>>(plan, work);
    __syncthreads();
    write_outputs(plan, work);
}

static bool has_floats(const projection_part &part) {
    return encoding_is_float(part.weight.layout.encoding);
}

static cudaError_t launch_parts_in_turn(const cuda_queue *queue, const projection_job &job) {
    cudaError_t status = job.count == 1 ? cudaErrorInvalidConfiguration : cudaSuccess;
    for (uint32_t i = 0; i < job.count && status == cudaSuccess; i++) {
        projection_job single = job;
        single.count = 1;
        single.parts[0] = job.parts[i];
        if (job.experts.choices) single.experts.matrices += i;
        if (job.out.mode == OUTPUT_GATE && i == 0) single.out.mode = OUTPUT_STORE;
        status = launch_fused_projection(queue, &single);
    }
    return status;
}

template <typename Step> static cudaError_t launch_steps(const cuda_queue *queue, const projection_job &job) {
    fused_plan plan;
    if (!plan_projection<Step>(queue, job, plan)) return launch_parts_in_turn(queue, job);
    launch_shape shape = {dim3(block_count(plan)), WORKERS + 1, plan.ring_at + plan.stages * plan.stage_bytes};
    if (plan.tokens == 1) return launch(queue, fused_projection<Step, single_token>, shape, plan);
    dim3 narrowing_blocks(DIV_UP(plan.steps, NARROWING_WARPS), job.in.tokens);
    cudaError_t status = launch(queue, narrow_tokens<Step>, {narrowing_blocks, NARROWING_WARPS, 0}, plan);
    return status == cudaSuccess ? launch(queue, fused_projection<Step, narrowed_tokens>, shape, plan) : status;
}

size_t fused_scratch_bytes(const projection_job *job) {
    if (job->in.tokens == 1 || job->experts.choices) return 0;
    return sizeof(narrowed_step) * job->in.tokens * DIV_UP(job->in.columns, float_step::BLOCKS * BLOCK_COLUMNS);
}

cudaError_t launch_fused_projection(const cuda_queue *queue, const projection_job *job) {
    const projection_part *end = job->parts + job->count;
    if (std::all_of(job->parts, end, has_floats)) return launch_steps<float_step>(queue, *job);
    if (std::none_of(job->parts, end, has_floats)) return launch_steps<integer_step>(queue, *job);
    return launch_parts_in_turn(queue, *job);
}
