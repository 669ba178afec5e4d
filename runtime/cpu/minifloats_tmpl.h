/* Takes matrices of minifloats through their kernels, a stretch at a time. */
#pragma once

#include "runtime/cpu/float6_tmpl.h"
#include "runtime/cpu/float8_tmpl.h"

/* Panel `p` of each band. */
ALWAYS_INLINE void add_minifloats(uint32_t bits, const cpu_band *bands, size_t count, uint32_t p,
                                  const matrix_input *input) {
    const matrix_layout *layout = bands->matrix->layout;
    stretch at = {.row_blocks = layout->blocks};
    for (; at.first < layout->blocks; at.first += at.blocks) {
        size_t group = at.first / layout->group_blocks;
        at.blocks = MIN_OF(MIN_OF((group + 1) * layout->group_blocks, layout->blocks) - at.first, STRETCH_BLOCKS);
        for (size_t b = 0; b < count; b++) {
            const matrix_view matrix = {bands[b].matrix->layout, bands[b].matrix->data, .step = 1};
            panel_view panel;
            open_panel(&matrix, bands[b].panels.first + p, &panel);
            load_scales(layout->encoding.scales, &matrix, &panel, group, at.scales[b]);
            at.codes[b] = panel.codes + at.first * bits * LINE_BYTES;
            at.out[b] = bands[b].out + p * PANEL_ROWS;
            if (input->tokens > 1) (bits == 8 ? share_float8 : share_float6)(&at, b, input);
        }
        if (input->tokens == 1)
            WITH_CONSTANT(together, count, MAX_BANDS,
                          bits == 8 ? stream_float8(together, &at, input) : stream_float6(together, &at, input))
    }
}

/* The bands have the same codes and groups, and the first has no fewer panels than the second. */
static void multiply_minifloats(const cpu_band *bands, size_t count, const matrix_input *input) {
    for (size_t b = 0; b < count; b++)
        memset(bands[b].out, 0, input->tokens * sizeof(float[BAND_ROWS]));
    for (uint32_t p = 0; bands->panels.first + p < bands->panels.end; p++) {
        if (bands[count - 1].panels.first + p == bands[count - 1].panels.end) count--;
        WITH_FLAG(is_wide, bands->matrix->layout->encoding.bits == 8,
                  add_minifloats(is_wide ? 8 : 6, bands, count, p, input))
    }
}
