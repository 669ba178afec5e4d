/* How the fused kernel's workers come by their inputs. A single token's are narrowed by every block for itself. Those
 * of several would take too long, and get a small kernel of their own first.
 *
 * A source has start(), which waits for the previous kernel; take(), which gives a step's operands; and prepare(),
 * which is told the next step once the registers are free again. */
#pragma once

#include "runtime/cuda/fused_plan.cuh"
#include "runtime/cuda/projection.cuh"

constexpr uint32_t NARROWING_WARPS = 4;

template <typename Step> static DEVICE uint32_t column_of(uint32_t step) {
    return step * Step::BLOCKS * BLOCK_COLUMNS + Step::column_of_lane();
}

template <typename Step>
static DEVICE void narrow_step(const projection_input &in, const raw_octet &raw, row_moments moments, uint32_t step,
                               narrowed_step &to) {
    float squares = warp_sum<Step::BLOCKS * BLOCK_OCTETS>(sum_of_squares(raw.inputs));
    Step::narrow(prepare_octet(in, raw, moments, column_of<Step>(step)), to);
    if (lane_index() == 0) to.squares = squares;
}

static DEVICE narrowed_step &narrowed_in_scratch(const fused_plan &plan, uint32_t token, uint32_t step) {
    return static_cast<narrowed_step *>(plan.job.scratch)[(size_t)token * plan.steps + step];
}

/* A warp for each step of each token. */
template <typename Step> static __global__ void narrow_tokens(KERNEL_ARGUMENT(fused_plan) plan) {
    take_turn();
    const projection_input &in = plan.job.in;
    uint32_t step = blockIdx.x * warp_count() + warp_index();
    if (step >= plan.steps) return;
    const float *row = input_row(in, blockIdx.y);
    raw_octet raw = load_raw_octet(in, row, column_of<Step>(step));
    narrow_step<Step>(in, raw, moments_to_prepare(in, row), step, narrowed_in_scratch(plan, blockIdx.y, step));
}

/* For several tokens. Columns of mma beyond them repeat the last. */
template <typename Step> struct narrowed_tokens {
    DEVICE void start(const fused_plan &, const block_work &) {
        await_predecessor();
    }

    DEVICE const narrowed_step &take(const fused_plan &plan, const block_work &work, uint32_t step) {
        return narrowed_in_scratch(plan, work.first_token + min(lane_index() / BLOCK_OCTETS, work.tokens - 1), step);
    }

    DEVICE void prepare(uint32_t) {
    }
};

template <typename Step> struct single_token {
    projection_input in;
    row_moments moments;
    raw_octet raw;

    DEVICE void start(const fused_plan &plan, const block_work &work) {
        const projection_job &job = plan.job;
        const device_matrix &first = job.parts[0].weight;
        in = job.in;
        if (job.experts.choices) in.rows = input_row(in, work.first_token / job.experts.places_per_input);
        if (first.layout.encoding.column_scales) /* an expert has its own */
            in.gain += (header().panels[0].matrix - first.data) / FLOAT_BYTES;
        uint32_t column = column_of<Step>(warp_index());
        raw.gains = in.gain ? load_octet(in, in.gain, column) : octet{};
        await_predecessor();
        raw.inputs = load_octet(in, in.rows, column);
        moments = moments_to_prepare(in, in.rows);
    }

    DEVICE const narrowed_step &take(const fused_plan &plan, const block_work &, uint32_t step) {
        worker_memory &own = reinterpret_cast<worker_memory *>(shared_memory() + plan.narrowed_at)[warp_index()];
        uint32_t next = column_of<Step>(step + WORKERS);
        if (next < in.columns) {
            copy_word_async(&own.touched[0][lane_index()], in.rows + next);
            if (in.gain) copy_word_async(&own.touched[1][lane_index()], in.gain + next);
        }
        commit_copies();
        __syncwarp();
        narrow_step<Step>(in, raw, moments, step, own.narrowed);
        __syncwarp();
        return own.narrowed;
    }

    DEVICE void prepare(uint32_t step) {
        await_copies<0>();
        raw = load_raw_octet(in, in.rows, column_of<Step>(step));
    }
};
