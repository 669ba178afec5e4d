/* Quantized weights times rounded inputs. A lane owns a row, so nothing is ever summed across lanes.
 *
 * A few tokens read the packed codes directly. Many share one unpacking of each stretch into whole bytes. Both add in
 * the same order, so a token's result does not depend on the batch that it is in. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

enum { MIN_TOKENS_TO_UNPACK = 3 };

/* How to read a block. Its fields are constants wherever it is passed. */
typedef struct {
    uint32_t stored_bits;
    bool looks_up;
    uint32_t value_bits; /* of the bytes that come out */
} code_form;

/* Over a span, a row's weights are scale * byte + offset. A span is a group, or the part of one in a stretch. */
typedef struct {
    vf scale[STRIPS], offset[STRIPS];
    uint32_t end; /* the block after its last, counted in the stretch */
} span;

typedef struct {
    const uint8_t *codes;
    const uint8_t *table;
    uint32_t span_count;
    uint8_t span_of_block[2 * STRETCH_BLOCKS]; /* twice as long, so that it is filled by stores of one size */
    span spans[STRETCH_BLOCKS];
} weight_stretch;

ALWAYS_INLINE vu load_quad(code_form form, const uint8_t *table, const uint8_t *block, uint32_t quad, size_t strip) {
    vu codes = {0};
    UNROLLED for (uint32_t power = 0; power < 4; power++) {
        uint32_t plane = 1U << power, start = PLANE_START(form.stored_bits, plane), shift = PLANE_SHIFT(plane, quad);
        if (!(form.stored_bits & plane)) continue;
        vu words = vu_load(block + PLANE_LINE(form.stored_bits, plane, quad) * LINE_BYTES + strip * VECTOR_BYTES);
        codes |= (shift >= start ? words >> (shift - start) : words << (start - shift)) & PLANE_MASK(plane) << start;
    }
    return form.looks_up ? vu_look_up(table, codes) : codes;
}

/* sums[t] += the block's bytes times token t's 32 inputs, times its scale. */
ALWAYS_INLINE void add_block(code_form form, uint32_t tokens, const uint8_t *table, const uint8_t *block,
                             const int8_t *inputs, const float *scales, vf (*sums)[STRIPS]) {
    dot_sum dots[INTEGER_TILE][STRIPS];
    UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
        vu weights[STRIPS];
        UNROLLED for (size_t s = 0; s < STRIPS; s++) {
            weights[s] = load_quad(form, table, block, quad, s);
        }
        UNROLLED for (size_t t = 0; t < tokens; t++) {
            vi four = vi_all_quads(inputs + t * sizeof(input_stretch) + quad * QUAD_COLUMNS);
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                dot_add(&dots[t][s], form.value_bits, quad, weights[s], four);
            }
        }
    }
    UNROLLED for (size_t t = 0; t < tokens; t++) {
        UNROLLED for (size_t s = 0; s < STRIPS; s++) {
            sums[t][s] += vf_from_vi(dot_total(dots[t][s])) * scales[t * sizeof(input_stretch) / sizeof(float)];
        }
    }
}

ALWAYS_INLINE void add_stretch(code_form form, uint32_t tokens, bool streams, const weight_stretch *weights,
                               const input_stretch *inputs, float *out) {
    size_t block_bytes = (size_t)form.stored_bits * LINE_BYTES, first = 0;
    size_t input_share = tokens * sizeof(input_stretch) / STRETCH_BLOCKS; /* of the next tile's, fetched each block */
    for (const span *part = weights->spans; part < weights->spans + weights->span_count; first = part++->end) {
        vf sums[INTEGER_TILE][STRIPS];
        memset(sums, 0, tokens * sizeof *sums);
        for (size_t b = first; b < part->end; b++) {
            const uint8_t *block = weights->codes + b * block_bytes;
            if (streams)
                prefetch_range(block + PREFETCH_BYTES, block_bytes);
            else
                prefetch_range((const uint8_t *)(inputs + tokens) + b * input_share, input_share);
            add_block(form, tokens, weights->table, block, inputs->codes + b * BLOCK_COLUMNS, inputs->scales + b, sums);
        }
        UNROLLED for (size_t t = 0; t < tokens; t++) {
            float input_sum = inputs[t].sums[part->end] - inputs[t].sums[first];
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                float *to = out + t * PANEL_ROWS + s * LANES;
                vf_store(to, vf_load(to) + sums[t][s] * part->scale[s] + input_sum * part->offset[s]);
            }
        }
    }
}

ALWAYS_INLINE void add_remainders(code_form form, const weight_stretch *weights, const input_stretch *input,
                                  const remainder_stretch *remainder, float *out) {
    for (uint32_t left = input->refined; left; left &= left - 1) {
        size_t b = (size_t)__builtin_ctz(left);
        const span *part = &weights->spans[weights->span_of_block[b]];
        float scale = input->scales[b] * (1.0F / REMAINDER_STEPS);
        vf sums[1][STRIPS] = {0};
        add_block(form, 1, weights->table, weights->codes + b * form.stored_bits * LINE_BYTES,
                  remainder->codes + b * BLOCK_COLUMNS, &scale, sums);
        UNROLLED for (size_t s = 0; s < STRIPS; s++) {
            vf_store(out + s * LANES, vf_load(out + s * LANES) + sums[0][s] * part->scale[s]);
        }
    }
}

ALWAYS_INLINE void add_tiles(uint32_t value_bits, const weight_stretch *weights, uint32_t tokens,
                             const input_stretch *inputs, const remainder_stretch *remainders, float *out) {
    code_form form = {8, false, value_bits};
    size_t t = 0;
    for (; t + INTEGER_TILE <= tokens; t += INTEGER_TILE) {
        add_stretch(form, INTEGER_TILE, false, weights, inputs + t, out + t * PANEL_ROWS);
        for (size_t i = t; i < t + INTEGER_TILE; i++)
            add_remainders(form, weights, inputs + i, remainders + i, out + i * PANEL_ROWS);
    }
    for (; t < tokens; t++) {
        add_stretch(form, 1, false, weights, inputs + t, out + t * PANEL_ROWS);
        add_remainders(form, weights, inputs + t, remainders + t, out + t * PANEL_ROWS);
    }
}

__attribute__((noinline)) static void add_unpacked(uint32_t value_bits, const weight_stretch *weights, uint32_t tokens,
                                                   const input_stretch *inputs, const remainder_stretch *remainders,
                                                   float *out) {
    if (value_bits <= 4)
        add_tiles(4, weights, tokens, inputs, remainders, out);
    else if (value_bits <= 7)
        add_tiles(7, weights, tokens, inputs, remainders, out);
    else
        add_tiles(8, weights, tokens, inputs, remainders, out);
}

ALWAYS_INLINE void add_tokens(code_form form, weight_stretch *weights, uint32_t tokens, const input_stretch *inputs,
                              const remainder_stretch *remainders, float *out) {
    if (tokens < MIN_TOKENS_TO_UNPACK) {
        for (size_t t = 0; t < tokens; t++) {
            add_stretch(form, 1, true, weights, inputs + t, out + t * PANEL_ROWS);
            add_remainders(form, weights, inputs + t, remainders + t, out + t * PANEL_ROWS);
        }
        return;
    }
    vu unpacked[STRETCH_BLOCKS][BLOCK_QUADS][STRIPS];
    for (size_t b = 0; b < weights->spans[weights->span_count - 1].end; b++) {
        const uint8_t *block = weights->codes + b * form.stored_bits * LINE_BYTES;
        UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
            if (quad < form.stored_bits)
                __builtin_prefetch(block + (STRETCH_BLOCKS * form.stored_bits + quad) * LINE_BYTES, 0, 2);
            UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                unpacked[b][quad][s] = load_quad(form, weights->table, block, quad, s);
            }
        }
    }
    weights->codes = (const uint8_t *)unpacked;
    add_unpacked(form.value_bits, weights, tokens, inputs, remainders, out);
}

ALWAYS_INLINE vf load_nested_scales(const cpu_matrix *matrix, const uint8_t *entries, size_t first_row, size_t group) {
    const matrix_layout *layout = matrix->layout;
    const nested_scales *nested = (const void *)(matrix->data + layout->nested_offset);
    const float *second_level = (const float *)(nested + 1);
    size_t last = (size_t)layout->rows * layout->groups - 1; /* rows of padding have no second-level scale */
    vf mapped, factors;
    UNROLLED for (size_t lane = 0; lane < LANES; lane++) {
        mapped[lane] = nested->map[entries[lane]];
        factors[lane] = second_level[MIN_OF((first_row + lane) * layout->groups + group, last) / NESTED_RUN];
    }
    return mapped * factors + nested->mean;
}

ALWAYS_INLINE void load_span(const cpu_matrix *matrix, uint32_t panel, size_t group, float base, span *out) {
    const matrix_layout *layout = matrix->layout;
    const uint8_t *entries = matrix->data + panel_offset(layout, panel) + group * layout->group_bytes;
    __builtin_prefetch(entries + layout->panel_bytes);
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        vf scale, offset = {0};
        switch (layout->encoding.scales) {
        case SCALES_BF16_OFFSET:
            scale = (vf)(vu_load(entries + s * VECTOR_BYTES) << 16);
            offset = (vf)(vu_load(entries + s * VECTOR_BYTES) & 0xffff0000);
            break;
        case SCALES_BF16:
            scale = (vf)(__builtin_convertvector(halves_load(entries + s * sizeof(half_lanes)), vu) << 16);
            break;
        case SCALES_F32: scale = vf_load(entries + s * VECTOR_BYTES); break;
        default: scale = load_nested_scales(matrix, entries + s * LANES, panel * PANEL_ROWS + s * LANES, group);
        }
        out->scale[s] = scale * matrix->levels.step;
        out->offset[s] = scale * base + offset;
    }
}

static void multiply_integers(const cpu_matrix *matrix, uint32_t panel, const matrix_input *input, float *out) {
    const matrix_layout *layout = matrix->layout;
    bool looks_up = layout->encoding.codes == CODES_TABLE;
    float base = matrix->levels.base + matrix->levels.step * (float)dot_bias(looks_up ? 8 : layout->encoding.bits);
    weight_stretch weights;
    weights.table = matrix->levels.bytes;
    uint32_t group = 0;
    for (uint32_t first = 0, slot = 0; first < layout->blocks; first += STRETCH_BLOCKS, slot += input->tokens) {
        uint32_t blocks = MIN_OF(STRETCH_BLOCKS, layout->blocks - first);
        weights.codes = matrix->data + panel_offset(layout, panel) + layout->scale_bytes + first * layout->block_bytes;
        weights.span_count = 0;
        for (uint32_t b = 0; b < blocks; weights.span_count++) {
            span *part = &weights.spans[weights.span_count];
            uint32_t group_end = (group + 1) * layout->group_blocks - first;
            load_span(matrix, panel, group, base, part);
            part->end = MIN_OF(group_end, blocks);
            group += group_end <= blocks;
            memset(weights.span_of_block + b, (int)weights.span_count, STRETCH_BLOCKS);
            b = part->end;
        }
        const input_stretch *inputs = input->stretches + slot;
        const remainder_stretch *remainders = input->remainders + slot;
        if (looks_up)
            add_tokens((code_form){TABLE_BITS, true, 8}, &weights, input->tokens, inputs, remainders, out);
        else
            WITH_CONSTANT(bits, layout->encoding.bits, 8,
                          add_tokens((code_form){bits, false, bits}, &weights, input->tokens, inputs, remainders, out))
    }
}
