/* Compiled once for each instruction set, with SIMD_HEADER naming its simd_<isa>.h. */
#include "runtime/cpu/attention_tmpl.h"
#include "runtime/cpu/floats_tmpl.h"
#include "runtime/cpu/integers_tmpl.h"
#include "runtime/cpu/rows_tmpl.h"

static void multiply(const cpu_matrix *matrix, uint32_t panel, const matrix_input *input, float *out) {
    memset(out, 0, (size_t)input->tokens * PANEL_ROWS * sizeof *out);
    if (encoding_is_float(matrix->layout->encoding))
        multiply_floats(matrix, panel, input, out);
    else
        multiply_integers(matrix, panel, input, out);
}

const cpu_kernels KERNELS = {
    {KERNELS_NAME, add_panel_products, normalize, sum_softmax}, prepare, multiply, activate, remember, attend};
