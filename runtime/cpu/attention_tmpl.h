/* Attention over the cache, a page at a time with a running softmax. Keys lie transposed, so that scores and outputs
 * are the same small matrix product, with nothing summed across lanes. */
#pragma once

#include "runtime/cpu/common_tmpl.h"

#include <math.h>

enum { TILE_ROWS = 4, MAX_TILE_VECTORS = MIN_OF(4, HEAD_ALIGNMENT / LANES) };

/* out[rows, width] += factors[rows, depth] * cached[depth, stride] */
typedef struct {
    float *out;
    size_t out_stride;
    const float *factors;
    size_t factor_stride;
    const uint8_t *cached;
    size_t cached_stride, depth, width;
} cache_product;

ALWAYS_INLINE vf load_cached(cache_kind kind, const uint8_t *cached, size_t index) {
    const uint8_t *from = cached + index * cache_element_bytes(kind);
    return kind == CACHE_F32 ? vf_load(from) : vf_from_f16(halves_load(from));
}

ALWAYS_INLINE void add_cache_tile(cache_kind kind, uint32_t rows, const cache_product *p, size_t first_row) {
    const size_t vectors = rows <= 2 ? MAX_TILE_VECTORS : 2;
    const float *factors = p->factors + first_row * p->factor_stride;
    for (size_t column = 0; column < p->width; column += vectors * LANES) {
        float *out = p->out + first_row * p->out_stride + column;
        vf sums[TILE_ROWS * MAX_TILE_VECTORS];
        UNROLLED for (size_t i = 0; i < rows * vectors; i++) {
            sums[i] = vf_load(out + i / vectors * p->out_stride + i % vectors * LANES);
        }
        for (size_t k = 0; k < p->depth; k++) {
            UNROLLED for (size_t i = 0; i < rows * vectors; i++) {
                sums[i] += load_cached(kind, p->cached, k * p->cached_stride + column + i % vectors * LANES) *
                           factors[i / vectors * p->factor_stride + k];
            }
        }
        UNROLLED for (size_t i = 0; i < rows * vectors; i++) {
            vf_store(out + i / vectors * p->out_stride + i % vectors * LANES, sums[i]);
        }
    }
}

static void add_cache_product(cache_kind kind, uint32_t count, const cache_product *product) {
    for (size_t row = 0; row < count; row += TILE_ROWS) {
        WITH_CONSTANT(rows, MIN_OF(TILE_ROWS, count - row), TILE_ROWS,
                      kind == CACHE_F32 ? add_cache_tile(CACHE_F32, rows, product, row)
                                        : add_cache_tile(CACHE_F16, rows, product, row))
    }
}

typedef struct {
    float peak, total;
} running_softmax;

/* Turns one page's scores into weights, and rescales what earlier pages gave if the peak has moved. */
static void weigh_page(float scores[PAGE_POSITIONS], uint32_t visible, running_softmax *softmax, float *mixed,
                       size_t width) {
    for (size_t i = visible; i < PAGE_POSITIONS; i++)
        scores[i] = -INFINITY;
    vf peaks = vf_all(softmax->peak), totals = {0};
    for (size_t i = 0; i < PAGE_POSITIONS; i += LANES)
        peaks = vf_max(peaks, vf_load(scores + i));
    float peak = vf_largest(peaks);
    for (size_t i = 0; i < PAGE_POSITIONS; i += LANES) {
        vf weights = vf_exp(vf_load(scores + i) - peak);
        vf_store(scores + i, weights);
        totals += weights;
    }
    if (peak != softmax->peak) {
        vf shrink = vf_exp(vf_all(softmax->peak - peak));
        for (size_t i = 0; i < width; i += LANES)
            vf_store(mixed + i, vf_load(mixed + i) * shrink);
        softmax->total *= shrink[0];
    }
    *softmax = (running_softmax){peak, softmax->total + vf_sum(totals)};
}

static void attend(const cached_head *head, const attention_row *rows, uint32_t count) {
    size_t size = head->head_size, width = value_stride(head->head_size), element = cache_element_bytes(head->kind);
    alignas(LINE_BYTES) float queries[MAX_ATTENTION_ROWS][MAX_HEAD_SIZE], mixed[MAX_ATTENTION_ROWS][MAX_HEAD_SIZE];
    alignas(LINE_BYTES) float scores[MAX_ATTENTION_ROWS][PAGE_POSITIONS];
    running_softmax softmax[MAX_ATTENTION_ROWS];
    for (size_t r = 0; r < count; r++) {
        memcpy(queries[r], rows[r].query, size * sizeof(float));
        memset(mixed[r], 0, width * sizeof(float));
        softmax[r] = (running_softmax){-INFINITY, 0};
    }
    uint32_t end = rows[count - 1].visible;
    for (uint32_t first = 0; first < end; first += PAGE_POSITIONS) {
        const uint8_t *keys = head->pages[first / PAGE_POSITIONS] + head->offset;
        const uint8_t *values = keys + size * PAGE_POSITIONS * element;
        size_t filled = MIN_OF(PAGE_POSITIONS, end - first);
        memset(scores, 0, count * sizeof *scores);
        add_cache_product(head->kind, count,
                          &(cache_product){*scores, PAGE_POSITIONS, *queries, MAX_HEAD_SIZE, keys, PAGE_POSITIONS, size,
                                           ROUND_UP(filled, HEAD_ALIGNMENT)});
        for (size_t r = 0; r < count; r++)
            weigh_page(scores[r], MAX_OF(rows[r].visible, first) - first, &softmax[r], mixed[r], width);
        add_cache_product(
            head->kind, count,
            &(cache_product){*mixed, MAX_HEAD_SIZE, *scores, PAGE_POSITIONS, values, width, filled, width});
    }
    for (size_t r = 0; r < count; r++) {
        float share = 1 / softmax[r].total;
#pragma omp simd
        for (size_t i = 0; i < size; i++)
            rows[r].out[i] = mixed[r][i] * share;
    }
}

/* Stores a head's `size` floats, `stride` elements apart. */
static void store_cached(cache_kind kind, const float *values, size_t size, uint8_t *to, size_t stride) {
    if (kind == CACHE_F32) {
        for (size_t i = 0; i < size; i++)
            memcpy(to + i * stride * sizeof(float), &values[i], sizeof(float));
        return;
    }
    for (size_t first = 0; first < size; first += LANES) {
        size_t count = MIN_OF(LANES, size - first);
        vf lanes = {0};
        count == LANES ? memcpy(&lanes, values + first, sizeof lanes)
                       : memcpy(&lanes, values + first, count * sizeof(float));
        half_lanes halves = vf_to_f16(lanes);
        for (size_t i = 0; i < count; i++)
            memcpy(to + (first + i) * stride * sizeof(uint16_t), &(uint16_t){halves[i]}, sizeof(uint16_t));
    }
}

static void remember(const cached_head *head, uint32_t position, const float *key, const float *value) {
    size_t size = head->head_size, slot = position % PAGE_POSITIONS, element = cache_element_bytes(head->kind);
    uint8_t *keys = head->pages[position / PAGE_POSITIONS] + head->offset;
    store_cached(head->kind, key, size, keys + slot * element, PAGE_POSITIONS);
    store_cached(head->kind, value, size,
                 keys + (size * PAGE_POSITIONS + slot * value_stride(head->head_size)) * element, 1);
}
