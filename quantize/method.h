/* The methods: each chooses the codes and scales of one row. */
#pragma once

#include "quantize/clip.h"
#include "quantize/codebook.h"
#include "quantize/scheme.h"

/* Sums of squares of the weights, and of what encoding changed in them. */
typedef struct {
    double signal, noise;
} error_sums;

static inline void error_sums_add(error_sums *sums, error_sums more) {
    *sums = (error_sums){sums->signal + more.signal, sums->noise + more.noise};
}

typedef struct {
    method method;
    const matrix_layout *layout;
    const uint8_t *prefix;       /* from matrix_write_prefix() */
    const clip_metric *clipping; /* or NULL */
    const float *group_peaks;    /* under SCALES_NESTED: the largest_magnitude() of every group, row after row */
    const codebook *book;        /* for METHOD_CODEBOOK, else NULL */
} row_encoder;

/* The largest magnitude that a method takes: beyond it, a decoded weight could be infinite. */
float method_limit(const row_encoder *encoder);

/* `column_scales` is read only if the encoding has them. `prefix` is zeroed and has layout->prefix_bytes. */
void matrix_write_prefix(const row_encoder *encoder, const float *column_scales, uint8_t *prefix);

/* Each array has an element for each column, padding included. */
typedef struct {
    float *values, largest; /* the row's weights, which are finite, and their largest_magnitude() */
    void *codes;            /* gets them, for panel_store_codes(); its padding is left alone */
    float *decoded;         /* gets what the codes stand for, unless they are f32 */
} row_buffers;

/* Chooses a row's codes, and stores its scales in the `panel` that holds it. */
void encode_row(const row_encoder *encoder, uint32_t row, const row_buffers *data, uint8_t *panel);
void add_row_errors(const row_buffers *data, size_t count, error_sums *sums);
