/* Quantized weights times terms, a tile at a time.
 *
 * A few tokens read the packed codes directly. More share one unpacking of each run. Both add in the same order, so a
 * token's result does not depend on the batch that it is in. */
#pragma once

#include "runtime/cpu/tile_tmpl.h"

enum { SCALED_BLOCKS = 8 * RUN_BLOCKS }; /* whose scales are loaded at once, when streaming */

/* As WITH_CONSTANT, for the blocks of a piece. */
#define WITH_PIECES(name, value, call) \
    UNROLLED for (uint32_t(name) = 1; (name) <= RUN_BLOCKS; (name) *= 2) { \
        if ((name) == (value)) (call); \
    }

ALWAYS_INLINE void add_next_tile(tile *at, uint32_t terms) {
    at->terms = terms;
    add_tile(*at);
    at->inputs += terms;
    at->out += terms * BAND_ROWS;
}

/* The first `count` terms of an input. */
typedef struct {
    const term_run *runs;
    uint32_t stride, count;
} term_list;

ALWAYS_INLINE const term_run *terms_of_span(term_list terms, span part) {
    return terms.runs + (size_t)(part.first / RUN_BLOCKS) * terms.stride;
}

/* Terms come in pairs, but for the rest of a table. */
ALWAYS_INLINE void stream_run(tile at, size_t scale_bytes, uint32_t terms) {
    for (size_t line = 0; line < scale_bytes; line += LINE_BYTES)
        prefetch_range(at.ahead + line, LINE_BYTES);
    at.ahead += scale_bytes;
    for (uint32_t tiles = terms / STREAM_TILE_TERMS; tiles; tiles--)
        add_next_tile(&at, STREAM_TILE_TERMS);
    if (terms % STREAM_TILE_TERMS >= 2) add_next_tile(&at, 2);
    if (terms % 2 && at.format.codes == CODES_TABLE) add_next_tile(&at, 1);
}

/* Some runs of a panel of each band, in turns. */
ALWAYS_INLINE void stream_runs(code_format format, const matrix_view *matrices, panel_view *panels, float *const *outs,
                               size_t count, span part, term_list terms) {
    const size_t pace = pace_of(matrices->layout), block_bytes = format.bits * LINE_BYTES;
    strip_scales scales[MAX_BANDS][SCALED_BLOCKS * STRIPS];
    for (size_t b = 0; b < count; b++)
        load_piece_scales(&matrices[b], &panels[b], part, scales[b], STRIPS);
    const term_run *inputs = terms_of_span(terms, part);
    for (size_t first = part.first; first < part.end; first += RUN_BLOCKS, inputs += terms.stride)
        for (size_t b = 0; b < count; b++)
            stream_run((tile){format, 0, STRIPS, matrices[b].table, panels[b].codes + first * block_bytes,
                              scales[b] + (first - part.first) / format.piece_blocks * STRIPS, inputs,
                              MIN_OF(RUN_BLOCKS, part.end - first), outs[b],
                              panels[b].scales + first * pace + PREFETCH_BYTES},
                       (pace - block_bytes) * RUN_BLOCKS, terms.count);
}

/* The first band has no fewer panels than the second. */
ALWAYS_INLINE void stream_bands(code_format format, const matrix_view *matrices, const cpu_band *bands, size_t count,
                                term_list terms) {
    const matrix_layout *layout = matrices->layout;
    for (uint32_t p = 0; bands->panels.first + p < bands->panels.end; p++) {
        panel_view panels[MAX_BANDS];
        float *outs[MAX_BANDS];
        if (bands[count - 1].panels.first + p == bands[count - 1].panels.end) count--;
        for (size_t b = 0; b < count; b++) {
            open_panel(&matrices[b], bands[b].panels.first + p, &panels[b]);
            outs[b] = bands[b].out + p * PANEL_ROWS;
        }
        for (uint32_t first = 0; first < layout->blocks; first += SCALED_BLOCKS)
            stream_runs(format, matrices, panels, outs, count, span_at(layout, first, SCALED_BLOCKS), terms);
    }
}

/* One run of the panels of a band. */
typedef struct {
    alignas(LINE_BYTES) uint8_t codes[BAND_PANELS][UNPACKED_PANEL_BYTES];
    strip_scales scales[RUN_BLOCKS * BAND_STRIPS];
    const uint8_t *ahead[BAND_PANELS]; /* what to fetch while these are in use */
    size_t panels, packed_bytes;
    span part;
} unpacked_run;

ALWAYS_INLINE void add_tiles_in_form(term_form form, uint32_t piece_blocks, const unpacked_run *weights,
                                     term_list terms, float *out) {
    const code_format format = {CODES_UNIFORM, 8, .is_unpacked = true, piece_blocks, form};
    const uint32_t most = TILE_TERMS - (form == FOR_WIDE_WEIGHTS); /* short chains need their totals in registers */
    const term_run *inputs = terms_of_span(terms, weights->part);
    size_t share = DIV_UP(weights->packed_bytes / LINE_BYTES * most, terms.count) * LINE_BYTES, fetched = 0;
    for (size_t t = 0; t < terms.count; t += most, fetched += share) {
        UNROLLED for (size_t at = 0; at < most * sizeof *inputs; at += LINE_BYTES) {
            __builtin_prefetch((const char *)(inputs + t + 2 * most) + at);
        }
        for (size_t p = 0; p < weights->panels; p++)
            for (size_t at = fetched; at < MIN_OF(fetched + share, weights->packed_bytes); at += LINE_BYTES)
                prefetch_range(weights->ahead[p] + at, LINE_BYTES);
        for (size_t p = 0; p < weights->panels; p += TILE_PANELS) {
            WITH_CONSTANT(
                count, MIN_OF(most, terms.count - t), most,
                add_tile((tile){format, count, TILE_STRIPS, .codes = weights->codes[p], weights->scales + p * STRIPS,
                                inputs + t, weights->part.end - weights->part.first,
                                out + t * BAND_ROWS + p * PANEL_ROWS, NULL}))
        }
    }
}

__attribute__((noinline)) static void add_tiles(term_form form, uint32_t piece_blocks, const unpacked_run *weights,
                                                term_list terms, float *out) {
    if (SHORT_SUMS && form == FOR_WIDE_WEIGHTS)
        WITH_PIECES(blocks, piece_blocks, add_tiles_in_form(FOR_WIDE_WEIGHTS, blocks, weights, terms, out))
    else
        WITH_PIECES(blocks, piece_blocks, add_tiles_in_form(FOR_NARROW_WEIGHTS, blocks, weights, terms, out))
}

/* A tile that reaches past the last panel repeats it, into rows of `out` that nobody reads. */
ALWAYS_INLINE void unpack_band(code_format format, const matrix_view *matrix, row_range range, term_list terms,
                               float *out) {
    const size_t block_bytes = format.bits * LINE_BYTES;
    const size_t next_band = (range.end - range.first) * matrix->layout->panel_bytes;
    const size_t pace = pace_of(matrix->layout);
    unpacked_run weights;
    panel_view panels[BAND_PANELS];
    weights.panels = ROUND_UP(range.end - range.first, TILE_PANELS);
    for (uint32_t p = 0; p < weights.panels; p++)
        open_panel(matrix, MIN_OF(range.first + p, range.end - 1), &panels[p]);
    for (uint32_t first = 0; first < matrix->layout->blocks; first += RUN_BLOCKS) {
        const span part = weights.part = span_at(matrix->layout, first, RUN_BLOCKS);
        weights.packed_bytes = ROUND_UP((part.end - first) * pace, LINE_BYTES);
        for (size_t p = 0; p < weights.panels; p++) {
            load_piece_scales(matrix, &panels[p], part, weights.scales + p * STRIPS, BAND_STRIPS);
            weights.ahead[p] = panels[p].scales + first * pace + next_band;
            uint8_t *to = weights.codes[p];
            for (size_t b = part.first; b < part.end; b++, to += UNPACKED_BLOCK_BYTES) {
                UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
                    UNROLLED for (size_t at = 0; at < LINE_BYTES; at += VECTOR_BYTES) {
                        vu bytes = load_quad(format, matrix->table, panels[p].codes + b * block_bytes + at, quad);
                        vf_store(to + quad * LINE_BYTES + at, (vf)bytes);
                    }
                }
            }
        }
        add_tiles(format.form, piece_blocks_of(matrix->layout), &weights, terms, out);
    }
}

ALWAYS_INLINE void add_codes(code_kind codes, uint32_t bits, const matrix_view *matrices, const cpu_band *bands,
                             size_t count, term_list terms) {
    const code_format format = {codes, bits, .form = form_for(NARROW_BITS, (encoding){codes, .bits = bits})};
    if (terms.count <= MAX_STREAMED_TERMS && (codes == CODES_TABLE || terms.count % 2 == 0))
        WITH_PIECES(blocks, piece_blocks_of(matrices->layout),
                    stream_bands((code_format){codes, bits, false, blocks, format.form}, matrices, bands, count, terms))
    else
        for (size_t b = 0; b < count; b++)
            unpack_band(format, &matrices[b], bands[b].panels, terms, bands[b].out);
}

__attribute__((noinline)) static void add_table_codes(bool of_rest, const cpu_band *bands, size_t count,
                                                      term_list terms) {
    matrix_view views[MAX_BANDS];
    for (size_t b = 0; b < count; b++)
        views[b] = view_of_table(bands[b].matrix, of_rest ? &bands[b].matrix->table_rest : &bands[b].matrix->table);
    add_codes(CODES_TABLE, TABLE_BITS, views, bands, count, terms);
}

ALWAYS_INLINE void add_width(code_kind codes, uint32_t bits, const cpu_band *bands, size_t count, term_list terms) {
    typeof(view_of_grid) *view_of = codes == CODES_CODEBOOK ? view_of_codebook : view_of_grid;
    const matrix_view views[] = {view_of(bands[0].matrix), view_of(bands[count - 1].matrix)};
    add_codes(codes, bits, views, bands, count, terms);
}

/* A function for each kind and width: the compiler's time grows faster than a function's size. */
typedef void code_adder(const cpu_band *bands, size_t count, term_list terms);

// clang-format off
#define EACH_WIDTH(X) \
    X(UNIFORM, 1) X(UNIFORM, 2) X(UNIFORM, 3) X(UNIFORM, 4) X(UNIFORM, 5) X(UNIFORM, 6) X(UNIFORM, 7) X(UNIFORM, 8) \
    X(CODEBOOK, 2) X(CODEBOOK, 3) X(CODEBOOK, 4) X(CODEBOOK, 5)
// clang-format on
#define DEFINE_ADDER(kind, bits) \
    static void add_##kind##_##bits(const cpu_band *bands, size_t count, term_list terms) { \
        add_width(CODES_##kind, bits, bands, count, terms); \
    }
#define LIST_ADDER(kind, bits) [CODES_##kind][bits] = add_##kind##_##bits,

EACH_WIDTH(DEFINE_ADDER)

static code_adder *const code_adders[CODE_KINDS][9] = {EACH_WIDTH(LIST_ADDER)};

static void add_second_terms(const matrix_input *input, float *out) {
    for (uint32_t token = 0; token < input->tokens; token++) {
        size_t second = second_term(input, token);
        for (size_t i = 0; second && i < BAND_ROWS; i += LANES) {
            float *sum = out + token * BAND_ROWS + i;
            vf_store(sum, vf_load(sum) + vf_load(out + second * BAND_ROWS + i));
        }
    }
}

/* The bands have the same kind of codes, and the same groups. */
static void multiply_integers(const cpu_band *bands, size_t count, const matrix_input *input) {
    encoding stored = bands->matrix->layout->encoding;
    term_list terms = {input->runs[form_for(NARROW_BITS, stored)], term_count(input), term_count(input)};
    for (size_t b = 0; b < count; b++)
        memset(bands[b].out, 0, terms.count * sizeof(float[BAND_ROWS]));
    if (stored.codes == CODES_TABLE) {
        add_table_codes(false, bands, count, terms);
        terms.count = input->fine_table_tokens; /* the product of two rests is too small to matter */
        if (terms.count) add_table_codes(true, bands, count, terms);
    } else {
        code_adders[stored.codes][stored.bits](bands, count, terms);
    }
    for (size_t b = 0; b < count; b++)
        add_second_terms(input, bands[b].out);
}
