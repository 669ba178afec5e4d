/* Attention over a slice of the cache. Keys lie transposed, so that scores and outputs are the same small matrix
 * product, with nothing summed across lanes. A row's result does not depend on the rows beside it. */
#pragma once

#include "runtime/cpu/rows_tmpl.h"

#include <float.h>
#include <math.h>

static_assert((size_t)SLICE_POSITIONS == MAX_HEAD_SIZE, "queries and weights are the same kind of factor");

enum { TILE_ROWS = 6, MAX_TILE_VECTORS = MIN_OF(4, HEAD_ALIGNMENT / LANES) };

/* out[rows, width] += factors[rows, depth] * cached[depth, stride] */
typedef struct {
    float *out;
    size_t out_stride;
    const float *factors; /* with rows SLICE_POSITIONS apart */
    const uint8_t *cached;
    size_t cached_stride, depth, width;
    const uint8_t *ahead; /* what the next product reads; it is fetched at the pace at which this one's is used */
} cache_product;

ALWAYS_INLINE vf load_cached(cache_kind kind, const uint8_t *from) {
    if (kind == CACHE_INT8) return vf_from_vi(load_bytes((const int8_t *)from));
    return kind == CACHE_F32 ? vf_load(from) : vf_from_f16(halves_load(from));
}

ALWAYS_INLINE void add_cache_tile(cache_kind kind, uint32_t rows, const cache_product *p, size_t first_row) {
    const size_t vectors = rows <= TILE_ROWS / 2 ? MAX_TILE_VECTORS : 2;
    const size_t vector_bytes = LANES * cache_element_bytes(kind);
    const float *factors = p->factors + first_row * SLICE_POSITIONS;
    const uint8_t *ahead = p->ahead;
    for (size_t column = 0; column < p->width; column += vectors * LANES) {
        float *out = p->out + first_row * p->out_stride + column;
        const uint8_t *cached = p->cached + column * cache_element_bytes(kind);
        vf sums[2 * TILE_ROWS];
        UNROLLED for (size_t i = 0; i < rows * vectors; i++) {
            sums[i] = vf_load(out + i / vectors * p->out_stride + i % vectors * LANES);
        }
        for (size_t k = 0; k < p->depth; k++, cached += p->cached_stride, ahead += vectors * vector_bytes) {
            prefetch_range(ahead, vectors * vector_bytes);
            /* The side with fewer vectors is held while the other passes, which leaves the sums their registers. */
            UNROLLED for (size_t i = 0; i < rows * vectors; i++) {
                size_t r = rows > vectors ? i / vectors : i % rows, v = rows > vectors ? i % vectors : i / rows;
                vf factor = vf_all(factors[r * SLICE_POSITIONS + k]), *sum = &sums[r * vectors + v];
                *sum = vf_fma(load_cached(kind, cached + v * vector_bytes), factor, *sum);
            }
        }
        UNROLLED for (size_t i = 0; i < rows * vectors; i++) {
            vf_store(out + i / vectors * p->out_stride + i % vectors * LANES, sums[i]);
        }
    }
}

static void add_cache_product(cache_kind kind, size_t first_row, size_t count, const cache_product *product) {
    WITH_CONSTANT(rows, count, TILE_ROWS,
                  kind == CACHE_F16   ? add_cache_tile(CACHE_F16, rows, product, first_row)
                  : kind == CACHE_F32 ? add_cache_tile(CACHE_F32, rows, product, first_row)
                                      : add_cache_tile(CACHE_INT8, rows, product, first_row))
}

/* The pages of a slice that some row sees. */
typedef struct {
    const cached_head *head;
    const attention_rows *rows;
    uint32_t start, pages;
    const uint8_t *keys[SLICE_PAGES], *values[SLICE_PAGES];
} slice_view;

static uint32_t visible_from(const attention_rows *rows, size_t row, uint32_t start, uint32_t most) {
    return MIN_OF(MAX_OF(rows->visible[row].end, start) - start, most);
}

typedef float slice_scores[MAX_ATTENTION_ROWS][SLICE_POSITIONS];

static void score_keys(const slice_view *slice, slice_scores scores) {
    const attention_rows *rows = slice->rows;
    size_t size = slice->head->head_size, stride = PAGE_POSITIONS * cache_element_bytes(slice->head->kind);
    for (size_t row = 0; row < rows->count; row++)
        memset(scores[row], 0, slice->pages * sizeof(float[PAGE_POSITIONS]));
    for (uint32_t page = 0; page < slice->pages; page++) {
        const uint8_t *ahead = page + 1 < slice->pages ? slice->keys[page + 1] : slice->values[0];
        for (size_t row = 0; row < rows->count; row += TILE_ROWS) {
            size_t count = MIN_OF(TILE_ROWS, rows->count - row);
            size_t seen = visible_from(rows, row + count - 1, slice->start + page * PAGE_POSITIONS, PAGE_POSITIONS);
            add_cache_product(slice->head->kind, row, count,
                              &(cache_product){*scores + page * PAGE_POSITIONS, SLICE_POSITIONS, *rows->queries,
                                               slice->keys[page], stride, size, seen, ahead});
        }
    }
}

/* Under CACHE_INT8, multiplies a row of scores by the keys' scales, or of weights by the values'. */
static void apply_scales(const slice_view *slice, bool of_values, size_t count, float *row) {
    size_t offset = page_scale_offset(slice->head->head_size, CACHE_INT8) + of_values * sizeof(float[PAGE_POSITIONS]);
    for (size_t i = 0; slice->head->kind == CACHE_INT8 && i < count; i += LANES) {
        vf scales = vf_load(slice->keys[i / PAGE_POSITIONS] + offset + i % PAGE_POSITIONS * sizeof(float));
        vf_store(row + i, vf_load(row + i) * scales);
    }
}

/* `distance` is the first key's position less the query's. */
static void add_alibi(float slope, float distance, size_t count, float *scores) {
#pragma omp simd
    for (int32_t i = 0; i < (int32_t)count; i++)
        scores[i] += slope * (distance + (float)i);
}

/* Turns a row's scores into weights, which are 0 for the positions that it does not see. */
static void weigh(const slice_view *slice, size_t row, float scores[SLICE_POSITIONS], float *extras) {
    const attention_rows *rows = slice->rows;
    row_range visible = rows->visible[row];
    size_t behind = MAX_OF(visible.first, slice->start) - slice->start; /* the window */
    size_t seen = behind < SLICE_POSITIONS ? visible_from(rows, row, slice->start, SLICE_POSITIONS) : 0;
    size_t whole = ROUND_UP(seen, LANES);
    apply_scales(slice, false, seen, scores);
    if (rows->score_cap > 0) cap(rows->score_cap, scores, whole);
    if (rows->slopes[row] > 0)
        add_alibi(rows->slopes[row], (float)slice->start - (float)(visible.end - 1), seen, scores);
    for (size_t i = 0; i < MIN_OF(behind, seen); i++)
        scores[i] = -INFINITY;
    for (size_t i = seen; i < whole; i++)
        scores[i] = -INFINITY;
    vf peaks = vf_all(-INFINITY), total = {0};
    for (size_t i = 0; i < whole; i += LANES)
        peaks = vf_max(peaks, vf_load(scores + i));
    float peak = vf_largest(peaks);
    for (size_t i = 0; i < whole; i += LANES) {
        vf weights = vf_exp_of_low(vf_load(scores + i) - peak);
        vf_store(scores + i, weights);
        total += weights;
    }
    apply_scales(slice, true, seen, scores);
    memset(scores + seen, 0, (slice->pages * PAGE_POSITIONS - seen) * sizeof *scores);
    extras[PARTIAL_PEAK] = peak;
    extras[PARTIAL_WEIGHT] = vf_sum(total);
}

static void mix_values(const slice_view *slice, slice_scores weights, const uint8_t *next_keys, float *partials) {
    const attention_rows *rows = slice->rows;
    size_t width = value_stride(slice->head->head_size), stride = width * cache_element_bytes(slice->head->kind);
    cache_product product = {NULL, partial_floats(slice->head->head_size), .cached_stride = stride, .width = width};
    product.out = partials;
    for (uint32_t page = 0; page < slice->pages; page++) {
        product.factors = *weights + page * PAGE_POSITIONS;
        product.cached = slice->values[page];
        product.ahead = page + 1 < slice->pages ? slice->values[page + 1] : next_keys;
        for (size_t row = 0; row < rows->count; row += TILE_ROWS) {
            size_t count = MIN_OF(TILE_ROWS, rows->count - row);
            product.depth = visible_from(rows, row + count - 1, slice->start + page * PAGE_POSITIONS, PAGE_POSITIONS);
            add_cache_product(slice->head->kind, row, count, &product);
        }
    }
}

static void attend(const cached_head *head, const attention_rows *rows, uint32_t index, float *partials) {
    slice_view slice = {head, rows, .start = index * SLICE_POSITIONS};
    uint32_t left = DIV_UP(rows->visible[rows->count - 1].end - slice.start, PAGE_POSITIONS);
    uint8_t *const *pages = head->pages + index * SLICE_PAGES;
    slice.pages = MIN_OF(left, SLICE_PAGES);
    for (size_t page = 0; page < SLICE_PAGES; page++) {
        slice.keys[page] = pages[MIN_OF(page, left - 1)] + head->offset;
        slice.values[page] = slice.keys[page] + head->head_size * PAGE_POSITIONS * cache_element_bytes(head->kind);
    }
    alignas(LINE_BYTES) slice_scores scores;
    size_t floats = partial_floats(head->head_size);
    memset(partials, 0, rows->count * floats * sizeof *partials);
    score_keys(&slice, scores);
    for (size_t row = 0; row < rows->count; row++)
        weigh(&slice, row, scores[row], partials + row * floats + value_stride(head->head_size));
    mix_values(&slice, scores, left > SLICE_PAGES ? pages[SLICE_PAGES] + head->offset : *slice.keys, partials);
}

static void merge(uint32_t head_size, uint32_t rows, const float *later, float *partials) {
    size_t width = value_stride(head_size), floats = partial_floats(head_size);
    for (size_t row = 0; row < rows; row++, later += floats, partials += floats) {
        const float *added = later + width;
        float *extras = partials + width, peak = MAX_OF(extras[PARTIAL_PEAK], added[PARTIAL_PEAK]);
        vf fades = vf_exp_of_low((vf){extras[PARTIAL_PEAK] - peak, added[PARTIAL_PEAK] - peak});
        for (size_t i = 0; i < width; i += LANES)
            vf_store(partials + i, vf_load(partials + i) * fades[0] + vf_load(later + i) * fades[1]);
        extras[PARTIAL_WEIGHT] = extras[PARTIAL_WEIGHT] * fades[0] + added[PARTIAL_WEIGHT] * fades[1];
        extras[PARTIAL_PEAK] = peak;
    }
}

static void rotate(const decoder_shape *shape, const float *angles, float scale, const float *restrict head,
                   float *restrict out) {
    size_t pairs = angles ? shape->rope_pairs : 0;
#pragma omp simd
    for (size_t i = 0; i < pairs; i++) {
        out[i] = (head[i] * angles[i] - head[i + pairs] * angles[i + pairs]) * scale;
        out[i + pairs] = (head[i + pairs] * angles[i] + head[i] * angles[i + pairs]) * scale;
    }
#pragma omp simd
    for (size_t i = 2 * pairs; i < shape->head_size; i++)
        out[i] = head[i] * scale;
}

static void turn(const decoder_shape *shape, norm_vectors norm, const float *angles, float scale, const float *head,
                 float *out) {
    float turned[MAX_HEAD_SIZE], normalized[MAX_HEAD_SIZE];
    if (norm.gain && shape->head_norms_follow_rope) {
        rotate(shape, angles, 1, head, turned);
        head = turned;
        angles = NULL;
    }
    if (norm.gain) normalize(shape, norm, head, shape->head_size, normalized);
    rotate(shape, angles, scale, norm.gain ? normalized : head, out);
}

/* Narrows a head, which is padded with zeros to value_stride(). Returns its scale under CACHE_INT8. */
static float narrow_head(cache_kind kind, const float *head, uint32_t size, uint8_t *to) {
    alignas(LINE_BYTES) float padded[MAX_HEAD_SIZE];
    size_t width = value_stride(size);
    memcpy(padded, head, size * sizeof *head);
    memset(padded + size, 0, (width - size) * sizeof *head);
    if (kind == CACHE_F32) memcpy(to, padded, width * sizeof *head);
    for (size_t i = 0; kind == CACHE_F16 && i < width; i += LANES) {
        half_lanes halves = vf_to_f16(vf_load(padded + i));
        memcpy(to + i * sizeof(uint16_t), &halves, sizeof halves);
    }
    if (kind != CACHE_INT8) return 1;
    float scale = largest_magnitude(padded, width) / INT8_MAX, inverse = scale < FLT_MIN ? 0 : 1 / scale;
    for (size_t i = 0; i < width; i += 2 * LANES)
        store_bytes((int8_t *)to + i, vi_round(vf_load(padded + i) * inverse),
                    vi_round(vf_load(padded + i + LANES) * inverse));
    return scale;
}

ALWAYS_INLINE void store_column(size_t element, const uint8_t *from, size_t count, uint8_t *to) {
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * PAGE_POSITIONS * element, from + i * element, element);
}

static void remember(const cached_head *head, uint32_t position, const float *key, const float *value) {
    uint32_t size = head->head_size;
    size_t slot = position % PAGE_POSITIONS, element = cache_element_bytes(head->kind);
    uint8_t *keys = head->pages[position / PAGE_POSITIONS] + head->offset, narrow_key[sizeof(float[MAX_HEAD_SIZE])];
    uint8_t *values = keys + (size * PAGE_POSITIONS + slot * value_stride(size)) * element;
    float scales[] = {narrow_head(head->kind, key, size, narrow_key), narrow_head(head->kind, value, size, values)};
    WITH_CONSTANT(bytes, element, sizeof(float), store_column(bytes, narrow_key, size, keys + slot * bytes))
    if (head->kind == CACHE_INT8)
        store_column(sizeof(float), (uint8_t *)scales, 2,
                     keys + page_scale_offset(size, CACHE_INT8) + slot * sizeof(float));
}
