/* Stores another library's codes and scales as they are, in one of our encodings. */
#pragma once

#include "quantize/import/coded_matrix.h"

/* The smallest encoding that holds the weight, when `tensor` gives its slices and its order of rows. Fails with the
 * reason if there is none. */
bool keep_encoding(const coded_weight *weight, const qtensor *tensor, encoding *stored, qerror *err);

/* Such as "kept:gptq-4-128". */
const char *keep_label(const coded_weight *weight, arena *memory);

/* One slice on its way. */
typedef struct {
    const coded_matrix *source;
    const qtensor *tensor;
    uint32_t slice;
    uint8_t *prefix; /* zeroed, with room for the layout's */
} kept_slice;

void keep_write_prefix(const kept_slice *kept);

/* Fills a zeroed panel, once the prefix is written. `scratch` has room for a panel's rows of codes, and zeroed padding.
 */
void keep_write_panel(const kept_slice *kept, uint32_t first_row, uint8_t *scratch, uint8_t *panel);
