/* The two ends of a projection, whichever route lies between: the norm of its input and the use of its results. */
#pragma once

#include "runtime/cuda/device.cuh"

/* A warp reads a row this many columns at a time, a quad to each lane. */
constexpr uint32_t SWEEP_COLUMNS = LANES * QUAD_COLUMNS;

/* Four values of an input row, the gain or the bias; zeros past the last column. */
DEVICE float4 load_quad(const projection_input &in, const float *row, uint32_t column) {
    if (in.aligned) return column < in.columns ? load<float4>(row + column) : float4{};
    auto at = [&](uint32_t i) { return column + i < in.columns ? row[column + i] : 0; };
    return {at(0), at(1), at(2), at(3)};
}

DEVICE const float *input_row(const projection_input &in, uint32_t token) {
    return in.rows + (size_t)token * in.columns;
}

DEVICE float norm_factor(const projection_input &in, float squares) {
    return 1 / sqrtf(squares * in.square_weight + in.epsilon);
}

/* A norm is (x - mean) * factor * gain + bias. */
struct row_moments {
    float mean, factor;
};

/* By a whole warp. The mean comes off before squaring, since it can dwarf the spread. */
DEVICE row_moments measure_row(const projection_input &in, const float *row) {
    float sum = 0, squares = 0;
    if (in.norm == NORM_LAYER) {
        for (uint32_t column = lane_index(); column < in.columns; column += LANES)
            sum += row[column];
    }
    float mean = warp_sum(sum) / (float)in.columns;
    for (uint32_t column = lane_index(); column < in.columns; column += LANES)
        squares += (row[column] - mean) * (row[column] - mean);
    return {mean, norm_factor(in, warp_sum(squares))};
}

/* By a whole warp. `out` may be `row`. */
DEVICE void normalize_row(const projection_input &in, const float *row, bool adds, float *out) {
    row_moments moments = measure_row(in, row);
    for (uint32_t i = lane_index(); i < in.columns; i += LANES)
        out[i] =
            (row[i] - moments.mean) * moments.factor * in.gain[i] + (in.bias ? in.bias[i] : 0) + (adds ? out[i] : 0);
}

DEVICE float4 multiply_quads(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

/* Past the last column the gain and the bias are zero, and so is the result. */
DEVICE float4 normalize_quad(const projection_input &in, float4 x, row_moments row, uint32_t column) {
    float4 gain = load_quad(in, in.gain, column), bias = in.bias ? load_quad(in, in.bias, column) : float4{};
    return {(x.x - row.mean) * row.factor * gain.x + bias.x, (x.y - row.mean) * row.factor * gain.y + bias.y,
            (x.z - row.mean) * row.factor * gain.z + bias.z, (x.w - row.mean) * row.factor * gain.w + bias.w};
}

DEVICE float activate(activation function, float x) {
    constexpr float SQRT_OF_2_OVER_PI = 0.7978845608F, SQRT_OF_HALF = 0.7071067812F;
    switch (function) {
    case ACTIVATION_SILU: return x / (1 + expf(-x));
    case ACTIVATION_GELU_TANH: return 0.5F * x * (1 + tanhf(SQRT_OF_2_OVER_PI * (x + 0.044715F * x * x * x)));
    case ACTIVATION_GELU: return 0.5F * x * (1 + erff(SQRT_OF_HALF * x));
    default: return x < 0 ? 0 : x; /* unlike fmaxf(), this passes a NaN on */
    }
}

/* What an output becomes. `earlier` is its old value under OUTPUT_ADD, and the gate's result under OUTPUT_GATE. */
DEVICE float combine(const projection_output &out, float earlier, float y) {
    if (out.mode == OUTPUT_STORE) return y;
    if (out.mode == OUTPUT_ADD) return earlier + y;
    if (out.mode == OUTPUT_CAP) return soft_cap(out.cap, y);
    float activated = activate(out.function, out.mode == OUTPUT_GATE ? earlier : y);
    return out.mode == OUTPUT_GATE ? activated * y : activated;
}
