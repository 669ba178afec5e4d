/* Puts rows' codes and scales where they belong in their panel. How they are chosen is up to the caller. */
#pragma once

#include "format/encoding.h"

/* `stored` is the group's entry as the scale kind defines it, in its low 1, 2, 4 or 8 bytes. */
void panel_store_scale(const matrix_layout *layout, uint8_t *panel, uint32_t row, uint32_t group, uint64_t stored);

/* Stores `count` rows of one panel. `codes` has, for each of them, one element for each column, padding included: a
 * byte for integer codes, else a float of their type. */
void panel_store_codes(const matrix_layout *layout, uint8_t *panel, uint32_t first_row, uint32_t count,
                       const void *codes);

static inline size_t row_code_bytes(const matrix_layout *layout) {
    return (size_t)layout->blocks * BLOCK_COLUMNS * ((layout->encoding.bits + 7) / 8);
}
