/* GPTQ (Frantar et al., 2022): rounds a row one column after another, each so as to undo what the errors before it did
 * to the layer's output. Every group is rounded under several grids at once, and keeps the one that did best. */
#pragma once

#include "quantize/feedback.h"
#include "quantize/method.h"

/* Rows of whole panels. Each array has `stride` elements a row. */
typedef struct {
    size_t rows, stride;
    const float *values;
    float *decoded;
    uint8_t *codes;  /* its padding is left alone */
    uint8_t *panels; /* get the scales */
} gptq_band;

void gptq_round(const row_encoder *encoder, const feedback *input, const gptq_band *band);
