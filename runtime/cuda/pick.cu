/* runtime/sampler.c's choice of a token, by a block for each draw, without sorting.
 *
 * A token's depth is how far its log-odds lie below the best one's, as a whole number. Top-k and top-p each keep the
 * tokens down to some depth, which is found ten bits at a time from histograms. Counts and weights are whole numbers
 * too, so their sums do not depend on the order of adding. */
#include "runtime/cuda/device.cuh"

constexpr uint32_t PICK_WARPS = 32, PICK_THREADS = PICK_WARPS * LANES, DIGIT_BITS = 10, DEPTH_BITS = 3 * DIGIT_BITS;
constexpr uint32_t TOO_DEEP = 1U << DEPTH_BITS;
constexpr float DEPTH_UNIT = (float)-NEGLIGIBLE_LOG_ODDS / TOO_DEEP, BEST_WEIGHT = 0x1p38F;

static_assert(PICK_THREADS == 1 << DIGIT_BITS, "a thread for each digit");

struct pick_memory {
    uint32_t bins[2][PICK_THREADS]; /* low and high words, since shared memory has no adder for 64 bits */
    uint64_t warp_totals[PICK_WARPS];
    ranked warp_bests[PICK_WARPS];
    uint64_t passed; /* this and the next two are those of the bin that was found */
    uint64_t amount;
    uint32_t digit;
};

static DEVICE pick_memory &memory() {
    return *reinterpret_cast<pick_memory *>(shared_memory());
}

/* A thread has every PICK_THREADS-th logit. It loads several before it looks at any. */
template <typename Visitor> static DEVICE void for_each_logit(const float *logits, uint32_t count, Visitor visit) {
    constexpr uint32_t AT_ONCE = 16;
    for (uint32_t first = threadIdx.x; first < count; first += AT_ONCE * PICK_THREADS) {
        float values[AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++)
            values[i] = logits[min(first + i * PICK_THREADS, count - 1)];
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++)
            if (first + i * PICK_THREADS < count) visit(first + i * PICK_THREADS, values[i]);
    }
}

static DEVICE ranked block_best(ranked own) {
    own = warp_best(own);
    __syncthreads();
    if (lane_index() == 0) memory().warp_bests[warp_index()] = own;
    __syncthreads();
    return warp_best(memory().warp_bests[lane_index()]);
}

struct running_sum {
    uint64_t before, total;
};

static DEVICE running_sum warp_scan(uint64_t own) {
    running_sum sum = {0, own};
    for (uint32_t distance = 1; distance < LANES; distance *= 2) {
        uint64_t other = __shfl_xor_sync(ALL_LANES, sum.total, (int)distance);
        sum = {sum.before + (lane_index() & distance ? other : 0), sum.total + other};
    }
    return sum;
}

static DEVICE running_sum block_scan(uint64_t own) {
    running_sum in_warp = warp_scan(own);
    __syncthreads();
    if (lane_index() == 0) memory().warp_totals[warp_index()] = in_warp.total;
    __syncthreads();
    running_sum of_warps = warp_scan(memory().warp_totals[lane_index()]);
    return {__shfl_sync(ALL_LANES, of_warps.before, (int)warp_index()) + in_warp.before, of_warps.total};
}

static DEVICE uint64_t weight_at(uint32_t depth) {
    return (uint64_t)(expf((float)depth * -DEPTH_UNIT) * BEST_WEIGHT);
}

struct candidates {
    const float *logits;
    uint32_t count;
    float peak, own_peak, depth_of_one;
    uint32_t end; /* the first depth that is left out */

    DEVICE uint32_t depth_of(float logit) const {
        return logit == peak ? 0 : (uint32_t)fminf((peak - logit) * depth_of_one, TOO_DEEP);
    }

    /* Once few are left, most threads have none. */
    template <typename Visitor> DEVICE void for_each(Visitor visit) const {
        if (depth_of(own_peak) >= end) return;
        for_each_logit(logits, count, [&](uint32_t id, float logit) {
            if (depth_of(logit) < end) visit(id, depth_of(logit));
        });
    }

    /* Keeps the best that together reach wanted(total) of the measure, and their equals. */
    template <typename Measure, typename Wanted> DEVICE void keep_best(Measure measure, Wanted wanted) {
        pick_memory &shared = memory();
        uint64_t missing = 0;
        for (uint32_t start = 0, shift = DEPTH_BITS - DIGIT_BITS;; shift -= DIGIT_BITS) {
            shared.bins[0][threadIdx.x] = shared.bins[1][threadIdx.x] = 0;
            __syncthreads();
            for_each([&](uint32_t, uint32_t depth) {
                if (depth < start) return;
                uint64_t amount = measure(depth);
                uint32_t digit = (depth - start) >> shift, low = (uint32_t)amount;
                uint32_t high = (uint32_t)(amount >> 32) + (atomicAdd(&shared.bins[0][digit], low) > ~low);
                if (high) atomicAdd(&shared.bins[1][digit], high);
            });
            __syncthreads();
            uint64_t own = (uint64_t)shared.bins[1][threadIdx.x] << 32 | shared.bins[0][threadIdx.x];
            running_sum sum = block_scan(own);
            if (!missing) missing = MIN_OF(MAX_OF(wanted(sum.total), (uint64_t)1), sum.total);
            if (sum.before < missing && missing <= sum.before + own) {
                shared.passed = sum.before;
                shared.amount = own;
                shared.digit = threadIdx.x;
            }
            __syncthreads();
            missing -= shared.passed;
            start += shared.digit << shift;
            end = min(end, start + (1U << shift));
            bool all_are_needed = shared.amount - missing < measure(end - 1);
            if (all_are_needed || shift == 0) return;
        }
    }
};

/* The row with the penalty applied and the gaps closed. A token that recurs gets the same value each time. */
static DEVICE const float *adjust(const token_draw &draw, float *adjusted) {
    if (!draw.penalized_count && !draw.gap_count) return draw.logits;
    for_each_logit(draw.logits, draw.choices, [&](uint32_t id, float logit) { adjusted[id] = logit; });
    __syncthreads();
    float penalty = (float)draw.settings.repeat_penalty;
    for (size_t i = threadIdx.x; i < draw.penalized_count; i += PICK_THREADS) {
        uint32_t id = (uint32_t)draw.penalized[i];
        if (id < draw.choices) adjusted[id] = PENALIZED(draw.logits[id], penalty);
    }
    __syncthreads();
    for (size_t i = threadIdx.x; i < draw.gap_count; i += PICK_THREADS)
        adjusted[draw.gaps[i]] = -INFINITY;
    __syncthreads();
    return adjusted;
}

static DEVICE void draw_token(candidates pool, const token_draw &draw, int32_t *token) {
    const sampling &settings = draw.settings;
    if (settings.top_k)
        pool.keep_best([](uint32_t) { return (uint64_t)1; }, [&](uint64_t) { return (uint64_t)settings.top_k; });
    if (settings.top_p < 1)
        pool.keep_best([](uint32_t depth) { return weight_at(depth); },
                       [&](uint64_t total) { return (uint64_t)ceil(settings.top_p * (double)total); });
    pool.end = min(pool.end, (uint32_t)fminf(-logf((float)settings.min_p) / DEPTH_UNIT, TOO_DEEP) + 1);

    uint64_t own = 0;
    pool.for_each([&](uint32_t, uint32_t depth) { own += weight_at(depth); });
    running_sum sum = block_scan(own);
    uint64_t remaining = MIN_OF((uint64_t)(draw.chance * (double)sum.total), sum.total - 1) - sum.before;
    if (remaining >= own) return; /* which it is too once it has wrapped round */
    pool.for_each([&](uint32_t id, uint32_t depth) {
        uint64_t weight = weight_at(depth);
        if (remaining < weight) *token = (int32_t)id;
        remaining -= weight;
    });
}

static __global__ void __launch_bounds__(PICK_THREADS) pick(KERNEL_ARGUMENT(pick_job) job) {
    take_turn();
    const token_draw &draw = job.draws[blockIdx.x];
    const float *logits = adjust(draw, job.adjusted + (size_t)blockIdx.x * job.vocabulary);
    ranked own = {-INFINITY, 0};
    float poison = 0;
    for_each_logit(draw.logits, job.vocabulary, [&](uint32_t id, float logit) {
        poison = fmaf(logit, 0, poison);
        if (logit > own.score && id < draw.choices) own = {logit, id};
    });
    if (logits != draw.logits) {
        own = {-INFINITY, 0};
        for_each_logit(logits, draw.choices, [&](uint32_t id, float logit) {
            if (logit > own.score) own = {logit, id};
        });
    }
    ranked best = block_best(poison == 0 ? own : ranked{INFINITY, (uint32_t)NO_TOKEN});
    int32_t *token = job.tokens + blockIdx.x;
    if (draw.settings.temperature > 0 && fabsf(best.score) < INFINITY)
        draw_token({logits, draw.choices, best.score, own.score, (float)(1 / (draw.settings.temperature * DEPTH_UNIT)),
                    TOO_DEEP},
                   draw, token);
    else if (threadIdx.x == 0)
        *token = (int32_t)best.index;
}

cudaError_t launch_pick(const cuda_queue *queue, const pick_job *job) {
    return launch(queue, pick, {dim3(job->count), PICK_WARPS, sizeof(pick_memory)}, *job);
}
