/* The two ends of a projection, whichever route lies between: the norm of its input and the use of its results. */
#pragma once

#include "runtime/cuda/operands.cuh"
#include "runtime/cuda/rotation.cuh"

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
#pragma unroll 8
        for (uint32_t column = lane_index(); column < in.columns; column += LANES)
            sum += row[column];
    }
    float mean = warp_sum(sum) / (float)in.columns;
#pragma unroll 8
    for (uint32_t column = lane_index(); column < in.columns; column += LANES)
        squares += (row[column] - mean) * (row[column] - mean);
    return {mean, norm_factor(in, warp_sum(squares))};
}

DEVICE float normed(const projection_input &in, row_moments moments, const float *row, uint32_t column) {
    return (row[column] - moments.mean) * moments.factor * in.gain[column] + (in.bias ? in.bias[column] : 0);
}

/* By a whole warp. `out` may be `row`. */
DEVICE void normalize_row(const projection_input &in, const float *row, bool adds, float *out) {
    row_moments moments = measure_row(in, row);
    for (uint32_t i = lane_index(); i < in.columns; i += LANES)
        out[i] = normed(in, moments, row, i) + (adds ? out[i] : 0);
}

/* Zeros past the last column. */
DEVICE octet load_octet(const projection_input &in, const float *row, uint32_t column) {
    float4 a = load_quad(in, row, column), b = load_quad(in, row, column + QUAD_COLUMNS);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

/* An octet of a row as it comes. Loading it is apart from using it, so that a kernel can load ahead. */
struct raw_octet {
    octet inputs, gains;
};

DEVICE raw_octet load_raw_octet(const projection_input &in, const float *row, uint32_t column) {
    return {load_octet(in, row, column), in.gain ? load_octet(in, in.gain, column) : octet{}};
}

/* By a whole warp: what prepare_octet() must know of the whole row. */
DEVICE row_moments moments_to_prepare(const projection_input &in, const float *row) {
    return in.gain && !in.factor_last ? measure_row(in, row) : row_moments{0, 1};
}

/* By a whole warp: norms and rotates. Past the last column the gain and the bias are zero, and so is the result. */
DEVICE octet prepare_octet(const projection_input &in, const raw_octet &raw, row_moments row, uint32_t column) {
    octet x = raw.inputs, bias = in.bias ? load_octet(in, in.bias, column) : octet{};
    if (in.gain) {
#pragma unroll
        for (uint32_t i = 0; i < OCTET_COLUMNS; i++)
            x.values[i] = fmaf((x.values[i] - row.mean) * row.factor, raw.gains.values[i], bias.values[i]);
    }
    if (in.rotates) rotate_columns(x.values, column, in.columns);
    return x;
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
