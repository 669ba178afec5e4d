/* The cache of keys and values on the device: where a head lies, and how each kind of element is read and written. */
#pragma once

#include "common/half.h"
#include "runtime/cuda/device.cuh"

struct f16_cache {
    using element = uint16_t;
    static constexpr bool IS_SCALED = false;

    static DEVICE element narrow(float value) {
        return (element)f16_pair(value, 0);
    }

    static DEVICE float2 load_two(const element *from) {
        return floats_of_f16_pair(load<uint32_t>(from));
    }

    static DEVICE void load_eight(const element *from, float4 (&quads)[2]) {
        uint4 pairs = load<uint4>(from);
        float2 a = floats_of_f16_pair(pairs.x), b = floats_of_f16_pair(pairs.y);
        float2 c = floats_of_f16_pair(pairs.z), d = floats_of_f16_pair(pairs.w);
        quads[0] = {a.x, a.y, b.x, b.y};
        quads[1] = {c.x, c.y, d.x, d.y};
    }
};

struct f32_cache {
    using element = float;
    static constexpr bool IS_SCALED = false;

    static DEVICE element narrow(float value) {
        return value;
    }

    static DEVICE float2 load_two(const element *from) {
        return load<float2>(from);
    }

    static DEVICE void load_eight(const element *from, float4 (&quads)[2]) {
        quads[0] = load<float4>(from);
        quads[1] = load<float4>(from + 4);
    }
};

struct int8_cache {
    using element = int8_t;
    static constexpr bool IS_SCALED = true;

    /* By its bits, so that a NaN is no trouble. */
    static DEVICE element narrow(float value) {
        return (element)__float_as_uint(value + ROUNDING_SHIFTER);
    }

    static DEVICE float byte_of(uint32_t word, uint32_t index) {
        return (int8_t)(word >> 8 * index);
    }

    static DEVICE float2 load_two(const element *from) {
        uint16_t pair = load<uint16_t>(from);
        return {byte_of(pair, 0), byte_of(pair, 1)};
    }

    static DEVICE void load_eight(const element *from, float4 (&quads)[2]) {
        uint2 words = load<uint2>(from);
        quads[0] = {byte_of(words.x, 0), byte_of(words.x, 1), byte_of(words.x, 2), byte_of(words.x, 3)};
        quads[1] = {byte_of(words.y, 0), byte_of(words.y, 1), byte_of(words.y, 2), byte_of(words.y, 3)};
    }
};

/* What the elements of a head, in the cache or in a copy of it, are to be multiplied by. */
template <typename Cache> DEVICE float head_scale(const attention_job &job, const uint8_t *head) {
    return Cache::IS_SCALED ? load<float>(head + job.padded_head_size) : 1;
}

/* `head` counts through a position's key heads and then its value heads. */
DEVICE uint8_t *cached_head(const attention_job &job, uint32_t position, uint32_t head) {
    return static_cast<uint8_t *>(job.cache) + ((size_t)position * 2 * job.kv_heads + head) * job.head_bytes;
}

/* `head` counts through a token's query, key and value heads. */
DEVICE float *projected_head(const attention_job &job, uint32_t token, uint32_t head) {
    return job.qkv + ((size_t)token * (job.heads + 2 * job.kv_heads) + head) * job.head_size;
}
