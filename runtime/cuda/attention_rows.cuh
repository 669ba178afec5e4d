/* A warp's attention for 16 rows, on tensor cores and with a running softmax.
 *
 * A lane has the rows lane / 4 and lane / 4 + 8. Neither product minds the order of a head's elements, so a lane takes
 * them by whole octets, and ends up with 16 consecutive outputs of each span. Rows of keys, values and queries are 16
 * bytes longer than their spans, which keeps these loads off each other's banks. */
#pragma once

#include "runtime/cuda/cache.cuh"

constexpr uint32_t WARP_ROWS = 16, SPAN = 64, QUAD_LANES = 4, MMA_POSITIONS = 8;

/* A partial result is a row's unnormalized sums, followed by this. */
struct alignas(COPY_BYTES) softmax_state {
    float peak;   /* the highest score */
    float weight; /* the sum of exp(score - peak) */
};

/* Zero if `score` stands for none, where the difference could be NaN. */
DEVICE float weight_below(float score, float peak) {
    return score == -INFINITY ? 0 : exp2f((score - peak) * 1.44269504F);
}

template <typename Cache, uint32_t SPANS> struct attention_rows {
    static constexpr uint32_t ELEMENT_BYTES = sizeof(typename Cache::element), TERMS = Cache::SPLITS ? 2 : 1;
    static constexpr uint32_t PITCH = SPANS * SPAN * ELEMENT_BYTES + COPY_BYTES;
    static constexpr uint32_t TERM_BYTES = SPANS * SPAN * sizeof(uint16_t);
    static constexpr uint32_t QUERY_PITCH = TERMS * TERM_BYTES + COPY_BYTES;
    static constexpr uint32_t PARTIAL_BYTES = SPANS * SPAN * sizeof(float) + sizeof(softmax_state);

    uint32_t positions[2]; /* of the rows' own tokens */
    float slopes[2];
    float peaks[2] = {-INFINITY, -INFINITY}, weights[2] = {}; /* of the weights, this lane's share */
    float sums[SPANS][OCTET_COLUMNS][4] = {};

    static DEVICE term_pairs terms_of(float first, float second) {
        return Cache::SPLITS ? split(first, second) : term_pairs{f16_pair(first, second), 0};
    }

    static DEVICE void store_query_pair(uint8_t *query, uint32_t element, float first, float second) {
        term_pairs terms = terms_of(first, second);
        store(query + element * sizeof(uint16_t), terms.high);
        if (TERMS == 2) store(query + TERM_BYTES + element * sizeof(uint16_t), terms.low);
    }

    static DEVICE void multiply(float (&to)[4], const uint32_t (&a)[TERMS][4], uint32_t b0, uint32_t b1) {
        if constexpr (Cache::SPLITS) {
            mma_bf16(to, a[1], b0, b1);
            mma_bf16(to, a[0], b0, b1);
        } else
            mma_f16(to, a[0], b0, b1);
    }

    /* scores[m] are those of the positions from m * MMA_POSITIONS on, as mma leaves them. */
    template <uint32_t MMAS>
    static DEVICE void score_keys(const uint8_t *queries, const uint8_t *keys, float (&scores)[MMAS][4]) {
        uint32_t group = lane_index() / QUAD_LANES, first = lane_index() % QUAD_LANES * 2 * OCTET_COLUMNS;
#pragma unroll
        for (uint32_t o = 0; o < 2 * SPANS; o++) {
            uint32_t element = o / 2 * SPAN + first + o % 2 * OCTET_COLUMNS, a[2][TERMS][4];
#pragma unroll
            for (uint32_t i = 0; i < 2 * TERMS; i++) {
                uint32_t r = i % 2, term = i / 2;
                uint4 pairs = load<uint4>(queries + (group + r * WARP_ROWS / 2) * QUERY_PITCH + term * TERM_BYTES +
                                          element * sizeof(uint16_t));
#pragma unroll
                for (uint32_t p = 0; p < 4; p++)
                    a[p / 2][term][p % 2 * 2 + r] = pair_in(pairs, p);
            }
#pragma unroll
            for (uint32_t m = 0; m < MMAS; m++) {
                auto key = Cache::load_octet(keys + (m * MMA_POSITIONS + group) * PITCH + element * ELEMENT_BYTES);
#pragma unroll
                for (uint32_t i = 0; i < 2 * Cache::TERMS; i++)
                    multiply(scores[m], a[i % 2], key.pairs[i / 2][i % 2 * 2], key.pairs[i / 2][i % 2 * 2 + 1]);
            }
        }
    }

    /* Which of a run's positions scores[m][i] belongs to. */
    static DEVICE uint32_t position_of(uint32_t m, uint32_t i) {
        return m * MMA_POSITIONS + lane_index() % QUAD_LANES * 2 + i % 2;
    }

    template <uint32_t MMAS, typename Visitor> static DEVICE void for_each_score(Visitor visit) {
#pragma unroll
        for (uint32_t i = 0; i < 4 * MMAS; i++)
            visit(i / 4, i % 4);
    }

    /* An age is the query's position less the key's, which wraps round for a later key. */
    template <uint32_t MMAS>
    DEVICE void finish_scores(const attention_job &job, const uint8_t *keys, uint32_t first, float (&scores)[MMAS][4]) {
        auto age = [&](uint32_t m, uint32_t i) { return positions[i / 2] - (first + position_of(m, i)); };
        for_each_score<MMAS>([&](uint32_t m, uint32_t i) {
            scores[m][i] *= job.scale * head_scale<Cache>(job, keys + position_of(m, i) * PITCH);
        });
        if (job.score_cap > 0)
            for_each_score<MMAS>([&](uint32_t m, uint32_t i) { scores[m][i] = soft_cap(job.score_cap, scores[m][i]); });
        if (job.slopes)
            for_each_score<MMAS>([&](uint32_t m, uint32_t i) { scores[m][i] -= slopes[i / 2] * (float)age(m, i); });
        for_each_score<MMAS>([&](uint32_t m, uint32_t i) {
            if (age(m, i) >= job.window) scores[m][i] = -INFINITY;
        });
    }

    /* Turns scores into weights, and fades what came before. */
    template <uint32_t MMAS> DEVICE void weigh(float (&scores)[MMAS][4]) {
        float raised[2] = {peaks[0], peaks[1]}, fades[2];
        for_each_score<MMAS>([&](uint32_t m, uint32_t i) { raised[i / 2] = fmaxf(raised[i / 2], scores[m][i]); });
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            raised[r] = warp_max<QUAD_LANES>(raised[r]);
            fades[r] = weight_below(peaks[r], raised[r]);
            peaks[r] = raised[r];
            weights[r] *= fades[r];
        }
        for_each_score<MMAS>([&](uint32_t m, uint32_t i) {
            scores[m][i] = weight_below(scores[m][i], peaks[i / 2]);
            weights[i / 2] += scores[m][i];
        });
        for_each_score<SPANS * OCTET_COLUMNS>(
            [&](uint32_t m, uint32_t i) { sums[m / OCTET_COLUMNS][m % OCTET_COLUMNS][i] *= fades[i / 2]; });
    }

    /* For 16 positions. The second operand wants pairs of positions, so two positions' octets are interleaved. */
    DEVICE void add_values(const attention_job &job, const uint8_t *values, const float (&early)[4],
                           const float (&late)[4]) {
        const uint8_t *heads[4];
        uint32_t a[TERMS][4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            heads[i] = values + position_of(i / 2, i) * PITCH;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const float *pair = (i < 2 ? early : late) + i % 2 * 2;
            term_pairs terms = terms_of(pair[0] * head_scale<Cache>(job, heads[i / 2 * 2]),
                                        pair[1] * head_scale<Cache>(job, heads[i / 2 * 2 + 1]));
            a[TERMS - 1][i] = terms.low;
            a[0][i] = terms.high;
        }
#pragma unroll
        for (uint32_t s = 0; s < SPANS; s++) {
            octet_terms<Cache::TERMS> at[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                at[i] = Cache::load_octet(heads[i] +
                                          (s * SPAN + lane_index() / QUAD_LANES * OCTET_COLUMNS) * ELEMENT_BYTES);
#pragma unroll
            for (uint32_t i = 0; i < Cache::TERMS * OCTET_COLUMNS; i++) {
                uint32_t term = i / OCTET_COLUMNS, e = i % OCTET_COLUMNS;
                auto pair = [&](uint32_t p) {
                    uint32_t first = at[p].pairs[term][e / 2], second = at[p + 1].pairs[term][e / 2];
                    return e % 2 ? high_halves(first, second) : low_halves(first, second);
                };
                multiply(sums[s][e], a, pair(0), pair(2));
            }
        }
    }

    /* Takes in the POSITIONS positions from `first` on. */
    template <uint32_t POSITIONS>
    DEVICE void add(const attention_job &job, const uint8_t *queries, const uint8_t *keys, const uint8_t *values,
                    uint32_t first) {
        float scores[POSITIONS / MMA_POSITIONS][4] = {};
        score_keys(queries, keys, scores);
        finish_scores(job, keys, first, scores);
        weigh(scores);
#pragma unroll
        for (uint32_t m = 0; m < POSITIONS / MMA_POSITIONS; m += 2)
            add_values(job, values + m * MMA_POSITIONS * PITCH, scores[m], scores[m + 1]);
    }

    /* Row r's goes to `to` + r * PARTIAL_BYTES. */
    DEVICE void store_partials(uint8_t *to) {
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            uint8_t *row = to + (lane_index() / QUAD_LANES + r * WARP_ROWS / 2) * PARTIAL_BYTES;
#pragma unroll
            for (uint32_t q = 0; q < 4 * SPANS; q++) {
                uint32_t e = q % 2 * 4, i = 2 * r + q % 4 / 2;
                const auto &span = sums[q / 4];
                uint32_t element = q / 4 * SPAN + lane_index() % QUAD_LANES * 2 * OCTET_COLUMNS + q % 4 * 4;
                store(row + element * sizeof(float),
                      float4{span[e][i], span[e + 1][i], span[e + 2][i], span[e + 3][i]});
            }
            float weight = warp_sum<QUAD_LANES>(weights[r]);
            if (lane_index() % QUAD_LANES == 0)
                store(row + PARTIAL_BYTES - sizeof(softmax_state), float4{peaks[r], weight, 0, 0});
        }
    }
};
