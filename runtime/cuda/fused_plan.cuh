/* How the fused kernel divides a projection among blocks, and what lies where in a block's shared memory. */
#pragma once

#include "runtime/cuda/fused_step.cuh"

#include <algorithm>

constexpr uint32_t WORKERS = 8, CARRIER = WORKERS;

struct fused_plan {
    projection_job job;
    uint32_t tokens;       /* the most of a block */
    uint32_t token_groups; /* neighbouring blocks, which share their weights through L2 */
    /* Panels are numbered through all parts, but a gate's have the same numbers as their partners. */
    uint32_t first_numbers[MAX_LINEAR_PARTS], all_numbers, block_numbers, sharers;
    uint32_t steps, chunks, stages;
    uint32_t ahead, early; /* as in cuda_tuning */
    stage_layout stage;
    uint32_t totals_at, narrowed_at, lookups_at[MAX_LINEAR_PARTS], ring_at; /* in shared memory */
    uint32_t partials_at, stage_bytes;                                      /* the workers' results end a stage */
    bool fills_lookup[MAX_LINEAR_PARTS];
};

struct panel_work {
    const uint8_t *matrix;
    uint32_t part, first_row;
};

/* Shared memory starts with this. */
struct alignas(COPY_BYTES) block_header {
    uint64_t barriers[MAX_FUSED_STAGES];
    panel_work panels[MAX_FUSED_PANELS];
    float biases[MAX_FUSED_PANELS][PANEL_ROWS];
    float squares[WORKERS][STEP_TOKENS];
};

struct block_work {
    uint32_t first_token, tokens, first_number, numbers, panels;
};

static DEVICE block_header &header() {
    return *reinterpret_cast<block_header *>(shared_memory());
}

/* Registers cannot hold a worker's next inputs while it multiplies. Copying a word of each lane's brings them to the L1
 * cache instead. */
struct worker_memory {
    narrowed_step narrowed;
    uint32_t touched[2][LANES];
};

/* A block on each multiprocessor, or as few rounds of them as will do. Several groups of tokens are bound by
 * arithmetic, which two blocks at once do better. */
static void plan_blocks(const cuda_queue *queue, fused_plan &plan) {
    const projection_job &job = plan.job;
    plan.tokens = job.experts.choices ? 1 : MIN_OF(job.in.tokens, STEP_TOKENS);
    plan.token_groups = DIV_UP(job.in.tokens, plan.tokens);
    plan.sharers = job.out.mode == OUTPUT_GATE ? job.count : 1;
    for (uint32_t i = 0; i < job.count; i++) {
        plan.first_numbers[i] = plan.sharers > 1 ? 0 : plan.all_numbers;
        plan.all_numbers = plan.first_numbers[i] + job.parts[i].weight.layout.panels;
    }
    uint32_t most = MAX_FUSED_PANELS / plan.sharers, at_once = queue->multiprocessors * (plan.token_groups > 1 ? 2 : 1);
    uint64_t blocks = ROUND_UP(DIV_UP((uint64_t)plan.all_numbers * plan.token_groups, most), at_once);
    uint32_t tiles = (uint32_t)MAX_OF(blocks / plan.token_groups, 1);
    plan.block_numbers =
        std::min(tuned_or(DIV_UP(queue->tuning.panels, plan.sharers), DIV_UP(plan.all_numbers, tiles)), most);
}

template <typename Step> static void plan_stage(fused_plan &plan) {
    uint32_t scale_bytes = 0, nested_bytes = 0, blocks = MIN_OF(plan.steps, WORKERS) * Step::BLOCKS;
    for (uint32_t i = 0; i < plan.job.count; i++) {
        const matrix_layout &layout = plan.job.parts[i].weight.layout;
        uint32_t groups =
            blocks % layout.group_blocks ? blocks / layout.group_blocks + 2 : blocks / layout.group_blocks;
        plan.stage.scales_at = MAX_OF(plan.stage.scales_at, blocks * layout.block_bytes);
        scale_bytes = MAX_OF(scale_bytes, MIN_OF(groups, layout.groups) * layout.group_bytes);
        if (layout.encoding.scales != SCALES_NESTED) continue;
        uint32_t run_bytes = PANEL_ROWS * layout.groups / NESTED_RUN * FLOAT_BYTES;
        nested_bytes = MAX_OF(nested_bytes, NESTED_HEAD_BYTES + run_bytes + 3 * COPY_BYTES);
    }
    plan.stage.nested_at = plan.stage.scales_at + scale_bytes;
    plan.partials_at = ROUND_UP(plan.stage.nested_at + nested_bytes, COPY_BYTES);
    plan.stage_bytes = ROUND_UP(plan.partials_at + WORKERS * plan.tokens * PANEL_ROWS * FLOAT_BYTES, PAIR_ENTRY_BYTES);
}

/* Parts with the same levels share a look-up table. Returns where the tables end. */
static uint32_t plan_lookups(fused_plan &plan, uint32_t at) {
    for (uint32_t i = 0; i < plan.job.count; i++) {
        const matrix_layout &own = plan.job.parts[i].weight.layout;
        if (own.encoding.codes != CODES_TABLE && own.encoding.codes != CODES_CODEBOOK) continue;
        auto twin = std::find_if(plan.job.parts, plan.job.parts + i, [&](const projection_part &part) {
            const matrix_layout &other = part.weight.layout;
            return other.encoding.codes == own.encoding.codes && other.encoding.bits == own.encoding.bits &&
                   std::equal(own.codebook, own.codebook + MAX_CODEBOOK_ENTRIES, other.codebook);
        });
        plan.fills_lookup[i] = twin == plan.job.parts + i;
        plan.lookups_at[i] = plan.fills_lookup[i] ? at : plan.lookups_at[twin - plan.job.parts];
        if (plan.fills_lookup[i]) at += lookup_bytes(own.encoding.bits);
    }
    return at;
}

static uint32_t block_count(const fused_plan &plan) {
    return DIV_UP(plan.all_numbers, plan.block_numbers) * plan.token_groups;
}

/* The ring gets what is left of half a multiprocessor, or of a whole one if no other block would come or that would not
 * be two stages. Returns false if not even one fits. */
static bool plan_shared_memory(const cuda_queue *queue, fused_plan &plan) {
    uint32_t panels = plan.block_numbers * plan.sharers;
    plan.totals_at = sizeof(block_header);
    plan.narrowed_at = plan.totals_at + panels * plan.tokens * PANEL_ROWS * FLOAT_BYTES;
    uint32_t narrowed_end = plan.narrowed_at + (plan.tokens == 1 ? WORKERS * (uint32_t)sizeof(worker_memory) : 0);
    plan.ring_at = plan_lookups(plan, ROUND_UP(narrowed_end, PAIR_ENTRY_BYTES));
    if (plan.ring_at + plan.stage_bytes > queue->shared_bytes) return false;
    bool pairs = (queue->overlaps || block_count(plan) > queue->multiprocessors) &&
                 plan.ring_at + 2 * plan.stage_bytes <= queue->paired_shared_bytes;
    uint32_t fitting = ((pairs ? queue->paired_shared_bytes : queue->shared_bytes) - plan.ring_at) / plan.stage_bytes;
    plan.stages = std::min({fitting, plan.chunks * panels, tuned_or(queue->tuning.stages, MAX_FUSED_STAGES)});
    plan.ahead = queue->tuning.ahead;
    plan.early = queue->tuning.early;
    return true;
}

/* False if the parts together need too much shared memory. */
template <typename Step>
static bool plan_projection(const cuda_queue *queue, const projection_job &job, fused_plan &plan) {
    plan = {};
    plan.job = job;
    plan.steps = DIV_UP(job.in.columns, Step::BLOCKS * BLOCK_COLUMNS);
    plan.chunks = DIV_UP(plan.steps, WORKERS);
    plan_blocks(queue, plan);
    plan_stage<Step>(plan);
    return plan_shared_memory(queue, plan);
}
