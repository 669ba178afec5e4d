/* The innermost loops of the integer kernels. A lane owns a row, so nothing is ever summed across lanes. */
#pragma once

#include "runtime/cpu/panel_tmpl.h"

enum {
    TILE_STRIPS = TILE_PANELS * STRIPS,
    UNPACKED_BLOCK_BYTES = BLOCK_QUADS * LINE_BYTES,
    UNPACKED_PANEL_BYTES = RUN_BLOCKS * UNPACKED_BLOCK_BYTES,
    BAND_STRIPS = BAND_PANELS * STRIPS,
    STREAM_TILE_TERMS = MIN_OF(4, 8 / STRIPS),
};

/* Some terms times some strips, over one run. The first three are constants wherever it is passed. */
typedef struct {
    code_format format;
    uint32_t terms, strips;
    table_bytes table;
    const uint8_t *codes;       /* of the run; those of a second panel lie UNPACKED_PANEL_BYTES further on */
    const strip_scales *scales; /* [piece][strip], with a band's strips if unpacked and a panel's otherwise */
    const term_run *inputs;
    size_t blocks;
    float *out;
    const uint8_t *ahead; /* packed codes fetch as many bytes from here as they take */
} tile;

typedef vi tile_sums[MAX_OF((int)TILE_TERMS, STREAM_TILE_TERMS)][TILE_STRIPS];

ALWAYS_INLINE const strip_scales *scales_of(tile at, size_t block) {
    return at.scales + block / at.format.piece_blocks * (at.format.is_unpacked ? BAND_STRIPS : STRIPS);
}

/* The totals are integers, unless each block has scales of its own. Then they are floats, and have those applied. */
ALWAYS_INLINE void add_chain(tile at, const uint8_t *block, uint32_t first_quad, size_t index, tile_sums totals) {
    const uint32_t quads = chain_quads(at.format.form);
    const size_t chain = index * (BLOCK_QUADS / quads) + first_quad / quads;
    tile_sums sums;
    UNROLLED for (uint32_t i = 0; i < quads; i++) {
        vu weights[TILE_STRIPS];
        UNROLLED for (size_t s = 0; s < at.strips; s++) {
            const uint8_t *strip = block + s / STRIPS * UNPACKED_PANEL_BYTES + s % STRIPS * VECTOR_BYTES;
            weights[s] = load_quad(at.format, at.table, strip, first_quad + i);
        }
        UNROLLED for (size_t t = 0; t < at.terms; t++) {
            vi codes = vi_all_words(at.inputs[t].codes + (chain * quads + i) * QUAD_COLUMNS);
            UNROLLED for (size_t s = 0; s < at.strips; s++) {
                sums[t][s] = in_register(add_products(i ? sums[t][s] : (vi){0}, weights[s], codes));
            }
        }
    }
    const strip_scales *scales = scales_of(at, index);
    const bool is_scaled = at.format.piece_blocks == 1;
    UNROLLED for (size_t t = 0; t < at.terms; t++) {
        vi factor = vi_all_words(&at.inputs[t].factors[chain]);
        UNROLLED for (size_t s = 0; s < at.strips; s++) {
            vi sum = times_factor(sums[t][s], factor), total = totals[t][s];
            if (is_scaled && !first_quad)
                total = (vi)vf_fma(scales[s].offset, vf_all(at.inputs[t].block_sums[index]), (vf)total);
            totals[t][s] = in_register(is_scaled ? (vi)vf_fma(vf_from_vi(sum), scales[s].scale, (vf)total)
                                                 : (vi)((vu)total + (vu)sum));
        }
    }
}

ALWAYS_INLINE void add_block(tile at, size_t index, tile_sums totals) {
    const size_t block_bytes = at.format.bits * LINE_BYTES;
    if (!at.format.is_unpacked) prefetch_range(at.ahead + index * block_bytes, block_bytes);
    UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad += chain_quads(at.format.form)) {
        add_chain(at, at.codes + index * block_bytes, quad, index, totals);
    }
}

/* From block `first` to below `end`: a run, or half of one. */
ALWAYS_INLINE void add_blocks(tile at, size_t first, size_t end) {
    tile_sums totals;
    UNROLLED for (size_t t = 0; t < at.terms; t++) {
        UNROLLED for (size_t s = 0; s < at.strips; s++) {
            totals[t][s] = (vi){0};
        }
    }
    if (at.format.piece_blocks == HALF_RUN_BLOCKS && !at.format.is_unpacked) { /* too short for a loop to pay */
        add_block(at, first, totals);
        if (first + 1 < end) add_block(at, first + 1, totals);
    } else {
        for (size_t index = first; index < end; index++)
            add_block(at, index, totals);
    }
    const strip_scales *scales = scales_of(at, first);
    const size_t summed = at.format.piece_blocks == RUN_BLOCKS ? WHOLE_RUN : first ? SECOND_HALF : FIRST_HALF;
    UNROLLED for (size_t t = 0; t < at.terms; t++) {
        vf input_sum = vf_all(at.inputs[t].sums[summed]), input_scale = vf_all(at.inputs[t].scale);
        UNROLLED for (size_t s = 0; s < at.strips; s++) {
            float *out = at.out + t * BAND_ROWS + s * LANES;
            if (at.format.piece_blocks == 1)
                vf_store(out, vf_fma((vf)totals[t][s], input_scale, vf_load(out)));
            else
                vf_store(out, vf_fma(vf_from_vi(totals[t][s]), input_scale * scales[s].scale,
                                     vf_fma(scales[s].offset, input_sum, vf_load(out))));
        }
    }
}

ALWAYS_INLINE void add_tile(tile at) {
    if (at.format.piece_blocks != HALF_RUN_BLOCKS)
        add_blocks(at, 0, at.blocks);
    else
        for (size_t first = 0; first < at.blocks; first += HALF_RUN_BLOCKS)
            add_blocks(at, first, MIN_OF(first + HALF_RUN_BLOCKS, at.blocks));
}
