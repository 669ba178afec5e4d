/* Rounds a token's input to terms. Each chain gets the finest step at which neither a code nor a sum overflows. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

#define LEAST_SCALE 0x1p-80F /* so that a run of zeros makes no subnormal numbers, which are slow */

enum { MAX_FACTOR = 512 }; /* so that a run's 128 products of 255 * 127, each times a factor, fit 32 bits */

/* With short sums, the first and the second pair of columns of each quad add up apart, so each has its own factor. */
#define OVER_CHAIN(value, join) \
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) { \
        if (!SHORT_SUMS || distance != 2) (value) = join(value, vf_swap(value, distance)); \
    }

ALWAYS_INLINE vf vf_add(vf a, vf b) {
    return a + b;
}

ALWAYS_INLINE vf finest_step(term_form form, const float *values) {
    const uint32_t columns = chain_quads(form) * QUAD_COLUMNS;
    vf first = vf_load(values), peak = vf_abs(first), magnitude = peak, sum = first;
    UNROLLED for (size_t i = LANES; i < columns; i += LANES) {
        peak = vf_max(peak, vf_abs(vf_load(values + i)));
        magnitude += vf_abs(vf_load(values + i));
        sum += vf_load(values + i);
    }
    OVER_CHAIN(peak, vf_max)
    if (!SHORT_SUMS) return peak * (1.0F / INT8_MAX);

    /* Weights are unsigned, so a sum is largest when the codes of one sign meet the highest weight, and the others 0.
     * Rounding can add a half to each code. */
    const uint32_t highest_weight = form == FOR_WIDE_WEIGHTS ? UINT8_MAX : (1 << NARROW_BITS) - 1;
    const uint32_t room = INT16_MAX / highest_weight - columns / 4;
    OVER_CHAIN(magnitude, vf_add)
    OVER_CHAIN(sum, vf_add)
    vf step = (magnitude + vf_abs(sum)) * (0.5F / (float)room);
    return room <= INT8_MAX ? step : vf_max(step, peak * (1.0F / INT8_MAX));
}

/* A second term counts in this fraction of the first one's step, so its codes reach half of this. */
ALWAYS_INLINE float refinement(term_form form) {
    return !SHORT_SUMS ? 128.0F : form == FOR_WIDE_WEIGHTS ? 32.0F : 64.0F;
}

/* Writes one chain of each term, and adds each one's values to its `sums`. */
ALWAYS_INLINE void round_chain(term_form form, size_t terms, const float *values, vf step, size_t chain,
                               term_run *const out[2], vf sums[2]) {
    const size_t columns = chain_quads(form) * QUAD_COLUMNS;
    vf per_step = 1 / step, totals[2] = {0};
    UNROLLED for (size_t at = 0; at < columns; at += 2 * LANES) {
        vf pair[] = {vf_load(values + at) * per_step, vf_load(values + at + LANES) * per_step};
        UNROLLED for (size_t t = 0; t < terms; t++) {
            vf whole[] = {vf_round(pair[0]), vf_round(pair[1])};
            store_bytes(out[t]->codes + chain * columns + at, vi_round(pair[0]), vi_round(pair[1]));
            totals[t] = at ? totals[t] + (whole[0] + whole[1]) : whole[0] + whole[1];
            pair[0] = (pair[0] - whole[0]) * refinement(form);
            pair[1] = (pair[1] - whole[1]) * refinement(form);
        }
    }
    UNROLLED for (size_t t = 0; t < terms; t++) {
        sums[t] += totals[t] * step;
    }
}

/* A value that is not finite makes the sums so too, which carry it into the result. The loops are apart so that the
 * processor can overlap their turns. */
ALWAYS_INLINE void round_run(term_form form, size_t terms, const float *values, size_t blocks, term_run *const out[2]) {
    const size_t columns = chain_quads(form) * QUAD_COLUMNS, block_chains = BLOCK_COLUMNS / columns;
    vf steps[MAX_RUN_CHAINS], sums[RUN_BLOCKS][2], widest = {0};
    for (size_t chain = 0; chain < blocks * block_chains; chain++) {
        steps[chain] = finest_step(form, values + chain * columns);
        widest = vf_max(widest, steps[chain]);
    }
    float scale = MAX_OF(vf_largest(widest) * (1.0F / (MAX_FACTOR - 1)), LEAST_SCALE), inverse = 1 / scale;
    for (size_t chain = 0; chain < blocks * block_chains; chain++) {
        vu factor = (vu)vi_round(steps[chain] * inverse + 0.501F);
        steps[chain] = vf_from_vi((vi)factor) * scale;
        UNROLLED for (size_t t = 0; t < terms; t++) {
            out[t]->factors[chain] = (int32_t)(factor[0] | (SHORT_SUMS ? factor[2] << 16 : 0));
        }
    }
    for (size_t block = 0; block < blocks; block++) {
        sums[block][0] = sums[block][1] = (vf){0};
        UNROLLED for (size_t part = 0; part < block_chains; part++) {
            size_t chain = block * block_chains + part;
            round_chain(form, terms, values + chain * columns, steps[chain], chain, out, sums[block]);
        }
    }
    UNROLLED for (size_t t = 0; t < terms; t++) {
        float unit = t ? 1 / refinement(form) : 1, halves[2] = {0};
        for (size_t block = 0; block < blocks; block++) {
            float block_sum = vf_sum(sums[block][t]);
            out[t]->block_sums[block] = block_sum * inverse;
            halves[block / HALF_RUN_BLOCKS] += block_sum;
        }
        out[t]->scale = scale * unit;
        out[t]->sums[FIRST_HALF] = halves[0] * unit;
        out[t]->sums[SECOND_HALF] = halves[1] * unit;
        out[t]->sums[WHOLE_RUN] = (halves[0] + halves[1]) * unit;
    }
}

ALWAYS_INLINE void round_runs(term_form form, const matrix_input *input, uint32_t token, size_t blocks) {
    const float *values = input->floats + token * input->stride;
    uint32_t second = second_term(input, token);
    term_run *run = input->runs[form];
    for (size_t first = 0; first < blocks; first += RUN_BLOCKS, values += RUN_COLUMNS, run += term_count(input)) {
        term_run *const out[] = {&run[token], &run[second]};
        UNROLLED for (size_t at = 0; at < sizeof *run; at += LINE_BYTES) {
            __builtin_prefetch((char *)(*out + 1) + at, 1); /* the next token's, which other cores read last */
        }
        WITH_CONSTANT(terms, second ? 2 : 1, 2, round_run(form, terms, values, MIN_OF(RUN_BLOCKS, blocks - first), out))
    }
}

static void round_to_terms(const matrix_input *input, uint32_t token, size_t blocks) {
    if (input->runs[FOR_NARROW_WEIGHTS]) round_runs(FOR_NARROW_WEIGHTS, input, token, blocks);
    if (SHORT_SUMS && input->runs[FOR_WIDE_WEIGHTS]) round_runs(FOR_WIDE_WEIGHTS, input, token, blocks);
}
