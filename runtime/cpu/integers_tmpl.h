/* Quantized weights times rounded inputs. A lane owns a row, so nothing is ever summed across lanes.
 *
 * A few tokens read the packed codes directly. Many share one unpacking of each stretch into shorts. Both add in the
 * same order, so a token's result does not depend on the batch that it is in. */
#pragma once

#include "common/half.h"
#include "runtime/cpu/common_tmpl.h"

enum { MIN_TOKENS_TO_UNPACK = 3, BLOCK_PAIRS = BLOCK_COLUMNS / 2, STREAM_CHAINS = 4 / STRIPS };

/* A panel as the integer kernels see it: a level is base + step * the short that its code unpacks to. */
typedef struct {
    const matrix_layout *layout;
    const uint8_t *prefix, *scales, *codes;
    uint32_t first_row;
    float base, step;
} panel_view;

/* Blocks that lie in one group and in one run. Over them, a row's weights are scale * short + offset. */
typedef struct {
    uint32_t first, end, group;
} span;

typedef struct {
    vf scale[STRIPS], offset[STRIPS];
} span_scales;

ALWAYS_INLINE span span_after(const matrix_layout *layout, span last) {
    uint32_t group = last.group + (last.end == (last.group + 1) * layout->group_blocks);
    uint32_t group_end = (group + 1) * layout->group_blocks, run_end = (last.end / RUN_BLOCKS + 1) * RUN_BLOCKS;
    return (span){last.end, MIN_OF(MIN_OF(group_end, run_end), layout->blocks), group};
}

ALWAYS_INLINE vf load_nested_scales(const panel_view *panel, const uint8_t *entries, size_t first_row, size_t group) {
    const matrix_layout *layout = panel->layout;
    const nested_scales *nested = (const void *)(panel->prefix + layout->nested_offset);
    const float *second_level = (const float *)(nested + 1);
    size_t last = (size_t)layout->rows * layout->groups - 1; /* rows of padding have no second-level scale */
    vf mapped, factors;
    UNROLLED for (size_t lane = 0; lane < LANES; lane++) {
        mapped[lane] = nested->map[entries[lane]];
        factors[lane] = second_level[MIN_OF((first_row + lane) * layout->groups + group, last) / NESTED_RUN];
    }
    return mapped * factors + nested->mean;
}

ALWAYS_INLINE span_scales load_scales(const panel_view *panel, size_t group) {
    const uint8_t *entries = panel->scales + group * panel->layout->group_bytes;
    __builtin_prefetch(entries + panel->layout->panel_bytes, 0, 2);
    span_scales out;
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        vf scale, offset = {0};
        switch (panel->layout->encoding.scales) {
        case SCALES_BF16_OFFSET:
            scale = (vf)(vu_load(entries + s * VECTOR_BYTES) << 16);
            offset = (vf)(vu_load(entries + s * VECTOR_BYTES) & 0xffff0000);
            break;
        case SCALES_BF16:
            scale = (vf)(__builtin_convertvector(halves_load(entries + s * sizeof(half_lanes)), vu) << 16);
            break;
        case SCALES_F32: scale = vf_load(entries + s * VECTOR_BYTES); break;
        default: scale = load_nested_scales(panel, entries + s * LANES, panel->first_row + s * LANES, group);
        }
        out.scale[s] = scale * panel->step;
        out.offset[s] = scale * panel->base + offset;
    }
    return out;
}

/* `bits` is a constant wherever it is passed, and so is whether there is a table. */
ALWAYS_INLINE quad_pairs load_quad(uint32_t bits, const short_table *table, const uint8_t *block, uint32_t quad,
                                   size_t strip) {
    vu codes = {0};
    UNROLLED for (uint32_t power = 0; power < 4; power++) {
        uint32_t plane = 1U << power, start = PLANE_START(bits, plane), shift = PLANE_SHIFT(plane, quad);
        if (!(bits & plane)) continue;
        vu words = vu_load(block + PLANE_LINE(bits, plane, quad) * LINE_BYTES + strip * VECTOR_BYTES);
        codes |= (shift >= start ? words >> (shift - start) : words << (start - shift)) & PLANE_MASK(plane) << start;
    }
    return table ? look_up(table, codes) : split_bytes(codes);
}

/* out += one token's integer sums over a span, scaled. */
ALWAYS_INLINE void add_span(const vi sums[STRIPS], const span_scales *weights, const input_stretch *input, span part,
                            float *out) {
    size_t first = part.first % STRETCH_BLOCKS, last = (part.end - 1) % STRETCH_BLOCKS;
    float input_scale = input->scales[first / RUN_BLOCKS];
    float input_sum = first % RUN_BLOCKS ? input->sums[last] - input->sums[first - 1] : input->sums[last];
    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
        vf total = vf_load(out + s * LANES) + input_sum * weights->offset[s];
        vf_store(out + s * LANES, total + vf_from_vi(sums[s]) * (input_scale * weights->scale[s]));
    }
}

ALWAYS_INLINE void multiply_streaming(uint32_t bits, const short_table *table, const panel_view *panel,
                                      const matrix_input *input, size_t token, float *out) {
    const uint8_t *block = panel->codes;
    float totals[PANEL_ROWS] = {0};
    for (span part = {0}; part.end < panel->layout->blocks;) {
        part = span_after(panel->layout, part);
        const input_stretch *stretch = &input->stretches[part.first / STRETCH_BLOCKS * input->tokens + token];
        const int16_t *inputs = stretch->codes + part.first % STRETCH_BLOCKS * BLOCK_COLUMNS;
        vi sums[STREAM_CHAINS][STRIPS] = {0};
        for (size_t b = part.first; b < part.end; b++, block += bits * LINE_BYTES, inputs += BLOCK_COLUMNS) {
            prefetch_range(block + PREFETCH_BYTES, bits * LINE_BYTES);
            UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
                UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                    quad_pairs weights = load_quad(bits, table, block, quad, s);
                    UNROLLED for (size_t pair = 2 * quad; pair < 2 * quad + 2; pair++) {
                        vi *sum = &sums[pair % STREAM_CHAINS][s];
                        *sum = add_products(*sum, weights.pairs[pair % 2], vi_all_pairs(inputs + 2 * pair));
                    }
                }
            }
        }
        UNROLLED for (size_t i = STRIPS; i < STREAM_CHAINS * STRIPS; i++) {
            sums[0][i % STRIPS] += sums[i / STRIPS][i % STRIPS];
        }
        span_scales scales = load_scales(panel, part.group);
        add_span(sums[0], &scales, stretch, part, totals);
    }
    memcpy(out, totals, sizeof totals);
}

typedef struct {
    vi pairs[STRETCH_BLOCKS * BLOCK_PAIRS][STRIPS];
    span_scales scales[STRETCH_BLOCKS];
    span spans[STRETCH_BLOCKS];
    size_t span_count;
} unpacked_stretch;

ALWAYS_INLINE void add_tile(uint32_t tokens, const unpacked_stretch *weights, const input_stretch *inputs, float *out) {
    const size_t quad_share = tokens * sizeof *inputs / (STRETCH_BLOCKS * BLOCK_QUADS);
    for (size_t i = 0; i < weights->span_count; i++) {
        span part = weights->spans[i];
        size_t first = part.first % STRETCH_BLOCKS * BLOCK_QUADS, end = first + (part.end - part.first) * BLOCK_QUADS;
        vi sums[INTEGER_TILE][STRIPS];
        UNROLLED for (size_t t = 0; t < tokens; t++) {
            memset(sums[t], 0, sizeof sums[t]);
        }
        for (size_t quad = first; quad < end; quad++) {
            /* The next tile's inputs, which follow these, are fetched at the pace at which these are used. */
            prefetch_range((const uint8_t *)(inputs + tokens) + quad * quad_share, quad_share);
            UNROLLED for (size_t odd = 0; odd < 2; odd++) {
                size_t pair = 2 * quad + odd;
                UNROLLED for (size_t t = 0; t < tokens; t++) {
                    vi both = vi_all_pairs(inputs[t].codes + 2 * pair);
                    UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                        sums[t][s] = add_products(sums[t][s], weights->pairs[pair][s], both);
                    }
                }
            }
        }
        UNROLLED for (size_t t = 0; t < tokens; t++) {
            add_span(sums[t], &weights->scales[i], &inputs[t], part, out + t * PANEL_ROWS);
        }
    }
}

__attribute__((noinline)) static void add_tiles(const unpacked_stretch *weights, const input_stretch *inputs,
                                                size_t count, float *out) {
    for (size_t t = 0; t < count; t += INTEGER_TILE) {
        WITH_CONSTANT(tokens, MIN_OF(INTEGER_TILE, count - t), INTEGER_TILE,
                      add_tile(tokens, weights, inputs + t, out + t * PANEL_ROWS))
    }
}

ALWAYS_INLINE void multiply_unpacking(uint32_t bits, const short_table *table, const panel_view *panel,
                                      const matrix_input *input, float *out) {
    const uint8_t *block = panel->codes;
    unpacked_stretch weights;
    span part = {0};
    for (const input_stretch *inputs = input->stretches; part.end < panel->layout->blocks; inputs += input->tokens) {
        size_t first = part.end, blocks = MIN_OF(STRETCH_BLOCKS, panel->layout->blocks - first);
        for (weights.span_count = 0; part.end < first + blocks; weights.span_count++) {
            weights.spans[weights.span_count] = part = span_after(panel->layout, part);
            weights.scales[weights.span_count] = load_scales(panel, part.group);
        }
        for (size_t b = 0; b < blocks; b++, block += bits * LINE_BYTES) {
            prefetch_range(block + STRETCH_BLOCKS * bits * LINE_BYTES, bits * LINE_BYTES);
            UNROLLED for (uint32_t i = 0; i < BLOCK_QUADS; i++) {
                UNROLLED for (size_t s = 0; s < STRIPS; s++) {
                    quad_pairs quad = load_quad(bits, table, block, i, s);
                    weights.pairs[b * BLOCK_PAIRS + 2 * i][s] = quad.pairs[0];
                    weights.pairs[b * BLOCK_PAIRS + 2 * i + 1][s] = quad.pairs[1];
                }
            }
        }
        add_tiles(&weights, inputs, input->tokens, out);
    }
}

ALWAYS_INLINE void multiply_codes(uint32_t bits, const short_table *table, const panel_view *panel,
                                  const matrix_input *input, float *out) {
    if (input->tokens >= MIN_TOKENS_TO_UNPACK)
        multiply_unpacking(bits, table, panel, input, out);
    else
        for (size_t t = 0; t < input->tokens; t++)
            multiply_streaming(bits, table, panel, input, t, out + t * PANEL_ROWS);
}

/* Returns the step. One that is not finite carries a damaged table into the result. */
ALWAYS_INLINE float round_table(const float entries[TABLE_ENTRIES], short_table *table) {
    vf peaks = {0}, poison = {0};
    for (size_t i = 0; i < TABLE_ENTRIES; i += LANES) {
        peaks = vf_max(peaks, vf_abs(vf_load(entries + i)));
        poison += vf_load(entries + i) * 0;
    }
    float peak = MAX_OF(vf_largest(peaks), 0x1p-100F);
#pragma omp simd
    for (size_t i = 0; i < TABLE_ENTRIES; i++) {
        uint32_t level = bits_of_float(entries[i] * (MAX_LEVEL / peak) + ROUNDING_SHIFTER);
        table->entries[i] = (int16_t)level;
        table->low_bytes[i] = (uint8_t)level;
        table->high_bytes[i] = (uint8_t)(level >> 8);
    }
    return peak / MAX_LEVEL + vf_sum(poison);
}

static void multiply_integers(const cpu_matrix *matrix, uint32_t index, const matrix_input *input, float *out) {
    const matrix_layout *layout = matrix->layout;
    const uint8_t *start = matrix->data + panel_offset(layout, index);
    panel_view panel = {layout, matrix->data, start, start + layout->scale_bytes, index * PANEL_ROWS, 0, 1};
    if (layout->encoding.codes == CODES_TABLE) {
        short_table table;
        panel.step = round_table((const void *)matrix->data, &table);
        multiply_codes(TABLE_BITS, &table, &panel, input, out);
        return;
    }
    panel.base = (float)-(1 << (layout->encoding.bits - 1));
    WITH_CONSTANT(bits, layout->encoding.bits, 8, multiply_codes(bits, NULL, &panel, input, out))
}
