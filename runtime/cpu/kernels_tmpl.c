/* Compiled once for each instruction set, with SIMD_HEADER naming its simd_<isa>.h. */
#include "runtime/cpu/attention_tmpl.h"
#include "runtime/cpu/floats_tmpl.h"
#include "runtime/cpu/integers_tmpl.h"
#include "runtime/cpu/minifloats_tmpl.h"
#include "runtime/cpu/rows_tmpl.h"
#include "runtime/cpu/terms_tmpl.h"

static void prepare(const decoder_shape *shape, const projection *what, const float *row, uint32_t columns,
                    const matrix_input *input, uint32_t token) {
    float *values = input->floats + token * input->stride;
    if (input->column_order)
        gather_normed(shape, what->norm, input->column_order, row, columns, values);
    else if (what->norm.gain)
        normalize(shape, what->norm, row, columns, values);
    else
        memcpy(values, row, columns * sizeof *row);
    if (input->column_scales) {
#pragma omp simd
        for (size_t i = 0; i < columns; i++)
            values[i] *= input->column_scales[i];
    }
    if (input->rotates) rotate_input(values, columns);
    if (input->rounding != INPUTS_FLOAT) round_row(input->rounding, values, columns);
    memset(values + columns, 0, (ROUND_UP(columns, BLOCK_COLUMNS) - columns) * sizeof *values);
    size_t blocks = DIV_UP(columns, BLOCK_COLUMNS);
    round_to_terms(input, token, blocks);
    if (input->shorts) round_to_shorts(values, blocks, input->shorts + token * blocks);
}

static bool are_alike(encoding a, encoding b) {
    return a.codes == b.codes && a.bits == b.bits && a.group == b.group;
}

static void multiply(const cpu_band *bands, size_t count, const matrix_input *input) {
    for (size_t b = 0, together; b < count; b += together) {
        encoding stored = bands[b].matrix->layout->encoding;
        together = b + 1 < count && are_alike(stored, bands[b + 1].matrix->layout->encoding) ? 2 : 1;
        if (takes_terms(stored))
            multiply_integers(bands + b, together, input);
        else
            (encoding_is_float(stored) ? multiply_floats : multiply_minifloats)(bands + b, together, input);
    }
}

const cpu_kernels KERNELS = {
    .math = {KERNELS_NAME, add_panel_products, normalize, activate, sum_softmax},
    .narrow_bits = NARROW_BITS,
    .prepare = prepare,
    .multiply = multiply,
    .cap = cap,
    .turn = turn,
    .remember = remember,
    .attend = attend,
    .merge = merge,
};
