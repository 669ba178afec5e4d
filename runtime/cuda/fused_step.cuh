/* One step of the fused kernel: a warp multiplies some blocks of one panel by up to eight tokens, on tensor cores. The
 * weights are the first operand, and the tokens are the columns of the second. There are two kinds of step, one for
 * integer codes and one for floats. Each has:
 *   BLOCKS                     the blocks in a step
 *   column_of_lane()           where in a step the lane's octet of inputs starts
 *   narrow(prepared, to)       by a whole warp: makes one token's operands
 *   with_multiplier(matrix, place, visit)
 *                              calls visit() with a function that takes a stage, its panel's first row and the inputs,
 * and returns the lane's results. Whatever a matrix's panels have in common is worked out before.
 */
#pragma once

#include "runtime/cuda/matrix.cuh"

#include <type_traits>

constexpr uint32_t STEP_TOKENS = 8, STEP_OPERANDS = LANES / BLOCK_OCTETS;

/* One token's inputs to one step. */
struct alignas(COPY_BYTES) narrowed_step {
    uint4 octets[STEP_OPERANDS][BLOCK_OCTETS];
    float block_sums[STEP_OPERANDS];
    float factor;  /* of all the above */
    float squares; /* of the inputs before their norm */
};

/* What a lane holds of them: operands of token lane / 4, and the factors of the two tokens whose results it gets. */
struct step_inputs {
    uint4 octets[STEP_OPERANDS];
    term_pairs block_sums;
    float factors[2];
};

DEVICE step_inputs load_step_inputs(const narrowed_step &own) {
    uint32_t place = lane_place().octet;
    step_inputs inputs;
#pragma unroll
    for (uint32_t i = 0; i < STEP_OPERANDS; i++)
        inputs.octets[i] = own.octets[i][place];
    float2 sums = load<float2>(own.block_sums + 2 * place);
    inputs.block_sums = split(sums.x, sums.y);
    for (uint32_t i = 0; i < 2; i++)
        inputs.factors[i] = __shfl_sync(ALL_LANES, own.factor, (int)((2 * place + i) * BLOCK_OCTETS));
    return inputs;
}

/* A stage has one chunk of one panel: its codes, its scales, and if they are nested, the nested_scales and then the
 * panel's second-level scales, both in whole pieces of COPY_BYTES. */
struct stage_layout {
    uint32_t scales_at, nested_at;
};

constexpr uint32_t NESTED_HEAD_BYTES = ROUND_UP(sizeof(nested_scales), COPY_BYTES), FLOAT_BYTES = sizeof(float);

/* Where a second-level scale lies, from the start of the nested_scales. */
DEVICE uint32_t nested_place(uint32_t run) {
    return (uint32_t)sizeof(nested_scales) + run * FLOAT_BYTES;
}

struct step_place {
    stage_layout stage;
    uint32_t chunk_block, own_block; /* the chunk's first in the matrix, and the step's first in the chunk */
    const uint8_t *lookup;
    block_place lane;
};

/* As mma leaves them: [row][token] for the rows at lane_place() and two neighbouring tokens. */
struct step_results {
    float values[4];
};

/* Inputs are f16. The levels are multiplied unscaled, and the scales are applied to the float sums. */
struct integer_step {
    static constexpr uint32_t BLOCKS = STEP_OPERANDS;

    static DEVICE uint32_t column_of_lane() {
        return lane_index() * OCTET_COLUMNS;
    }

    /* The sums are of the rounded inputs, since a large offset cancels against what the levels made of those. */
    static DEVICE void narrow(const octet &x, narrowed_step &to) {
        float factor = f16_factor(warp_max(largest_of(x.values, 0))), sum = 0;
        float inverse = __uint_as_float(0x7f000000 - __float_as_uint(factor)); /* of a power of two */
        uint32_t pairs[OCTET_COLUMNS / 2];
#pragma unroll
        for (uint32_t i = 0; i < OCTET_COLUMNS / 2; i++) {
            pairs[i] = f16_pair(x.values[2 * i] * inverse, x.values[2 * i + 1] * inverse);
            float2 rounded = floats_of_f16_pair(pairs[i]);
            sum += rounded.x + rounded.y;
        }
        sum = warp_sum<BLOCK_OCTETS>(sum);
        to.octets[lane_index() / BLOCK_OCTETS][lane_place().octet] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        if (lane_place().octet == 0) to.block_sums[lane_index() / BLOCK_OCTETS] = sum;
        if (lane_index() == 0) to.factor = factor;
    }

    /* Of the four lanes that share two rows, each reads the scales of two blocks. Blocks past the row's end hold stale
     * codes, but their inputs are zeros. */
    struct lane_scales {
        uint32_t place;       /* in a stage */
        uint32_t group_index; /* counted along the panel's rows */
    };

    static DEVICE lane_scales find_scales(const device_matrix &matrix, const step_place &at, uint32_t which) {
        uint32_t block = at.chunk_block + at.own_block + 2 * at.lane.octet + which;
        uint32_t group = group_of(matrix, min(block, matrix.layout.blocks - 1));
        return {at.stage.scales_at + scale_place(matrix, at.lane.row, group - group_of(matrix, at.chunk_block)),
                at.lane.row * matrix.layout.groups + group};
    }

    /* The offsets also centre uniform codes. Only the low bits of a panel's first group's index matter. */
    static DEVICE scale_pair read_lane_scales(const device_matrix &matrix, const uint8_t *stage, uint32_t nested_at,
                                              lane_scales own, uint32_t first_row, float middle) {
        if (matrix.layout.encoding.scales != SCALES_NESTED)
            return read_scales(matrix.reading, stage + own.place, -middle);
        uint32_t groups = matrix.layout.groups, first = first_row * groups,
                 index = first % NESTED_RUN + own.group_index;
        auto runs = reinterpret_cast<const float *>(stage + nested_at + NESTED_HEAD_BYTES +
                                                    nested_place(first / NESTED_RUN) % COPY_BYTES);
        return read_nested_scales(stage + nested_at, stage + own.place,
                                  {runs[index / NESTED_RUN], runs[(index + groups) / NESTED_RUN]}, -middle);
    }

    /* Offsets times the blocks' sums make a small matrix product of their own. */
    static DEVICE step_results multiply_offsets(const scale_pair (&scaling)[2], term_pairs sums) {
        term_pairs rows[2];
        for (uint32_t r = 0; r < 2; r++)
            rows[r] = split(scaling[0].offsets[r], scaling[1].offsets[r]);
        const uint32_t offsets[] = {rows[0].high, rows[1].high, rows[0].low, rows[1].low};
        step_results results = {};
        mma_bf16(results.values, offsets, sums.low, sums.low);
        mma_bf16(results.values, offsets, sums.high, sums.high);
        return results;
    }

    /* Each run of SPAN blocks lies within a group. An octet's two quads have sums of their own, which keeps two chains
     * of mma going at once. */
    template <typename Codec, uint32_t SPAN>
    static DEVICE void add_levels(const uint8_t *codes, block_place lane, uint32_t lookup, const step_inputs &inputs,
                                  const scale_pair (&scaling)[2], step_results &results) {
        constexpr uint32_t CHAINS = SPAN > 1 || Codec::UPPER_WEIGHT != 1 ? 2 : 1;
        float totals[4] = {};
#pragma unroll
        for (uint32_t first = 0; first < BLOCKS; first += SPAN) {
            float sums[2][4] = {};
#pragma unroll
            for (uint32_t block = first; block < first + SPAN; block++) {
                auto octets = Codec::fetch(codes + block * Codec::BITS * LINE_BYTES, lane);
#pragma unroll
                for (uint32_t quad = 0; quad < 2; quad++) {
                    uint32_t levels[4];
#pragma unroll
                    for (uint32_t i = 0; i < 4; i++)
                        levels[i] = Codec::pair(octets.rows[i % 2], 2 * quad + i / 2, lookup);
                    mma_f16(sums[quad % CHAINS], levels, pair_in(inputs.octets[block], 2 * quad),
                            pair_in(inputs.octets[block], 2 * quad + 1));
                }
            }
#pragma unroll
            for (uint32_t r = 0; r < 2; r++) {
                float scale = __shfl_sync(ALL_LANES, scaling[first % 2].scales[r], (int)first / 2, BLOCK_OCTETS);
#pragma unroll
                for (uint32_t i = 2 * r; i < 2 * r + 2; i++) {
                    float sum = CHAINS == 2 ? fmaf(sums[1][i], Codec::UPPER_WEIGHT, sums[0][i]) : sums[0][i];
                    totals[i] = fmaf(sum, scale, totals[i]);
                }
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            results.values[i] = fmaf(totals[i], Codec::UNIT, results.values[i]) * inputs.factors[i % 2];
    }

    template <typename Visitor>
    static DEVICE void with_multiplier(const device_matrix &matrix, const step_place &at, Visitor visit) {
        const matrix_layout &layout = matrix.layout;
        const lane_scales own[] = {find_scales(matrix, at, 0), find_scales(matrix, at, 1)};
        uint32_t lookup = shared_address(own_lookup(at.lookup, layout.encoding.bits));
        uint32_t group_blocks = layout.groups == 1 ? BLOCKS : layout.group_blocks;
        auto with_span = [&]<typename Codec, uint32_t SPAN>(Codec, std::integral_constant<uint32_t, SPAN>) {
            visit([&](const uint8_t *stage, uint32_t first_row, const step_inputs &inputs) {
                auto read = [&](lane_scales which) {
                    return read_lane_scales(matrix, stage, at.stage.nested_at, which, first_row, Codec::MIDDLE);
                };
                scale_pair scaling[2] = {read(own[0])};
                scaling[1] = SPAN == 1 ? read(own[1]) : scaling[0];
                step_results results = multiply_offsets(scaling, inputs.block_sums);
                add_levels<Codec, SPAN>(stage + at.own_block * Codec::BITS * LINE_BYTES, at.lane, lookup, inputs,
                                        scaling, results);
                return results;
            });
        };
        with_integer_codec(layout.encoding, [&](auto codec) {
            if (group_blocks % 4 == 0)
                with_span(codec, std::integral_constant<uint32_t, 4>());
            else if (group_blocks % 2 == 0)
                with_span(codec, std::integral_constant<uint32_t, 2>());
            else
                with_span(codec, std::integral_constant<uint32_t, 1>());
        });
    }
};

/* Inputs are two bf16 terms: the first half of the operands are the high ones, and the rest the low. */
struct float_step {
    static constexpr uint32_t BLOCKS = STEP_OPERANDS / 2;

    static DEVICE uint32_t column_of_lane() {
        return lane_index() % (LANES / 2) * OCTET_COLUMNS;
    }

    static DEVICE void narrow(const octet &x, narrowed_step &to) {
        uint32_t pairs[OCTET_COLUMNS / 2];
#pragma unroll
        for (uint32_t i = 0; i < OCTET_COLUMNS / 2; i++) {
            term_pairs terms = split(x.values[2 * i], x.values[2 * i + 1]);
            pairs[i] = lane_index() < LANES / 2 ? terms.high : terms.low;
        }
        to.octets[lane_index() / BLOCK_OCTETS][lane_place().octet] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        if (lane_index() < STEP_OPERANDS) to.block_sums[lane_index()] = 0;
        if (lane_index() == 0) to.factor = 1;
    }

    template <typename Codec>
    static DEVICE void add_block(const uint8_t *codes, block_place lane, const uint4 &high, const uint4 &low,
                                 float (&sums)[2][4]) {
        auto octets = Codec::fetch(codes, lane);
#pragma unroll
        for (uint32_t quad = 0; quad < 2; quad++) {
            uint32_t terms[2][4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) {
                term_pairs pairs = Codec::terms(octets.rows[i % 2], 2 * quad + i / 2);
                terms[0][i] = pairs.high;
                terms[1][i] = pairs.low;
            }
#pragma unroll
            for (uint32_t term = 0; term < Codec::TERMS; term++) {
                mma_bf16(sums[0], terms[term], pair_in(high, 2 * quad), pair_in(high, 2 * quad + 1));
                mma_bf16(sums[1], terms[term], pair_in(low, 2 * quad), pair_in(low, 2 * quad + 1));
            }
        }
    }

    template <typename Visitor>
    static DEVICE void with_multiplier(const device_matrix &matrix, const step_place &at, Visitor visit) {
        uint32_t blocks = matrix.layout.blocks - at.chunk_block - at.own_block;
        with_float_codec(matrix.layout.encoding, [&]<typename Codec>(Codec) {
            visit([&](const uint8_t *stage, uint32_t, const step_inputs &inputs) {
                float sums[2][4] = {};
#pragma unroll
                for (uint32_t block = 0; block < BLOCKS; block++)
                    if (block < blocks)
                        add_block<Codec>(stage + (at.own_block + block) * Codec::BITS * LINE_BYTES, at.lane,
                                         inputs.octets[block], inputs.octets[BLOCKS + block], sums);
                return step_results{{sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2],
                                     sums[0][3] + sums[1][3]}};
            });
        });
    }
};
