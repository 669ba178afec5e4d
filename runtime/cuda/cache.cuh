/* The cache of keys and values on the device: where a head lies, the way into it, and how each kind of element is read.
 *
 * A kind of cache has:
 *   element, narrow(value, factor)  what it stores; the factor is for a scaled cache
 *   TERMS, load_octet(from)  eight elements as that many terms of operands for mma()
 *   SPLITS                   whether those are bf16, and what they meet is two terms too, or all is single f16 */
#pragma once

#include "common/half.h"
#include "runtime/cuda/projection.cuh"

#include <float.h>

template <uint32_t TERMS> struct octet_terms {
    uint32_t pairs[TERMS][OCTET_COLUMNS / 2];
};

struct f16_cache {
    using element = uint16_t;
    static constexpr bool IS_SCALED = false, SPLITS = false;
    static constexpr uint32_t TERMS = 1;

    static DEVICE element narrow(float value, float) {
        return (element)f16_pair(value, 0);
    }

    static DEVICE octet_terms<TERMS> load_octet(const uint8_t *from) {
        uint4 pairs = load<uint4>(from);
        return {{{pairs.x, pairs.y, pairs.z, pairs.w}}};
    }
};

struct f32_cache {
    using element = float;
    static constexpr bool IS_SCALED = false, SPLITS = true;
    static constexpr uint32_t TERMS = 2;

    static DEVICE element narrow(float value, float) {
        return value;
    }

    static DEVICE octet_terms<TERMS> load_octet(const uint8_t *from) {
        float4 x = load<float4>(from), y = load<float4>(from + sizeof x);
        term_pairs a = split(x.x, x.y), b = split(x.z, x.w), c = split(y.x, y.y), d = split(y.z, y.w);
        return {{{a.high, b.high, c.high, d.high}, {a.low, b.low, c.low, d.low}}};
    }
};

struct int8_cache {
    using element = int8_t;
    static constexpr bool IS_SCALED = true, SPLITS = true;
    static constexpr uint32_t TERMS = 1;

    /* By its bits, so that a NaN is no trouble. */
    static DEVICE element narrow(float value, float factor) {
        return (element)__float_as_uint(fmaf(value, factor, ROUNDING_SHIFTER));
    }

    /* The bf16 with the bytes 0x43 and c is 128 + c, for c below 128, and 256 for c = 128. So the low seven bits make
     * one, and the sign bit another to subtract from it. */
    static DEVICE octet_terms<TERMS> load_octet(const uint8_t *from) {
        uint2 words = load<uint2>(from);
        octet_terms<TERMS> terms;
#pragma unroll
        for (uint32_t i = 0; i < OCTET_COLUMNS / 2; i++) {
            uint32_t raised = __byte_perm(i < 2 ? words.x : words.y, 0x43, i % 2 ? 0x4342 : 0x4140);
            terms.pairs[0][i] = bf16_pair_fma(raised & 0xff80ff80, BF16_ONES | 0x80008000, raised & 0xff7fff7f);
        }
        return terms;
    }
};

/* What the elements of a head, in the cache or in a copy of it, are to be multiplied by. */
template <typename Cache> DEVICE float head_scale(const attention_job &job, const uint8_t *head) {
    return Cache::IS_SCALED ? load<float>(head + job.padded_head_size) : 1;
}

/* `head` counts through a position's key heads and then its value heads. */
DEVICE uint8_t *cached_head(const attention_job &job, uint32_t sequence, uint32_t position, uint32_t head) {
    return static_cast<uint8_t *>(job.caches[sequence]) + ((size_t)position * 2 * job.kv_heads + head) * job.head_bytes;
}

/* `row` counts through all sequences' tokens, and `head` through a token's query, key and value heads. */
DEVICE float *projected_head(const attention_job &job, uint32_t row, uint32_t head) {
    return job.qkv + ((size_t)row * (job.heads + 2 * job.kv_heads) + head) * job.head_size;
}

/* By a whole block: the cosine and the sine of each pair. */
DEVICE void find_angles(const attention_job &job, uint32_t position, float2 *angles) {
    for (uint32_t i = threadIdx.x; i < job.rope_pairs; i += blockDim.x) {
        float sine, cosine;
        sincosf((float)position * job.rope->frequencies[i], &sine, &cosine);
        angles[i] = {cosine * job.rope->gain, sine * job.rope->gain};
    }
}

/* By a whole warp: norms and turns a query or a key in place. */
DEVICE void turn_head(const attention_job &job, bool is_key, const float2 *angles, float *values) {
    const projection_input &norm = job.head_norms[is_key];
    auto normalize_if = [&](bool now) {
        __syncwarp();
        if (norm.gain && now) normalize_row(norm, values, false, values);
        __syncwarp();
    };
    normalize_if(!job.norms_follow_rope);
    for (uint32_t i = lane_index(); i < job.rope_pairs; i += LANES) {
        float x = values[i], y = values[i + job.rope_pairs];
        values[i] = x * angles[i].x - y * angles[i].y;
        values[i + job.rope_pairs] = y * angles[i].x + x * angles[i].y;
    }
    normalize_if(job.norms_follow_rope);
}

/* By a whole warp: writes all of a head's bytes, as the cache holds them. The sum carries a NaN into the scale. */
template <typename Cache> DEVICE void store_head(const attention_job &job, const float *values, uint8_t *to) {
    float factor = 1;
    if constexpr (Cache::IS_SCALED) {
        float peak = 0, poison = 0;
        for (uint32_t i = lane_index(); i < job.head_size; i += LANES) {
            peak = fmaxf(peak, fabsf(values[i]));
            poison += values[i] * 0;
        }
        float scale = warp_max(peak) / INT8_MAX + warp_sum(poison);
        uint32_t at = job.padded_head_size + lane_index() * (uint32_t)sizeof scale;
        if (at < job.head_bytes) store(to + at, scale);
        factor = scale < FLT_MIN ? 0 : 1 / scale;
    }
    for (uint32_t i = lane_index(); i < job.padded_head_size; i += LANES)
        store(to + i * sizeof(typename Cache::element), Cache::narrow(i < job.head_size ? values[i] : 0, factor));
}
