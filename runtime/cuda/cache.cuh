/* The cache of keys and values on the device: where a head lies, and how each kind of element is read and written. */
#pragma once

#include "runtime/cuda/device.cuh"

struct f16_cache {
    using element = uint16_t;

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

/* `head` counts through a position's key heads and then its value heads. */
template <typename Cache>
DEVICE typename Cache::element *cached_head(const attention_job &job, uint32_t position, uint32_t head) {
    size_t index = (size_t)position * 2 * job.kv_heads + head;
    return static_cast<typename Cache::element *>(job.cache) + index * job.padded_head_size;
}

/* `head` counts through a token's query, key and value heads. */
DEVICE float *projected_head(const attention_job &job, uint32_t token, uint32_t head) {
    return job.qkv + ((size_t)token * (job.heads + 2 * job.kv_heads) + head) * job.head_size;
}
