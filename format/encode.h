/* Puts one row's codes and scales where they belong in its panel. How they are chosen is up to the caller. */
#pragma once

#include "format/encoding.h"

/* `stored` is the group's entry as the scale kind defines it, in its low 1, 2 or 4 bytes. */
void panel_store_scale(const matrix_layout *layout, uint8_t *panel, uint32_t row, uint32_t group, uint32_t stored);

/* `codes` has one element for each column, padding included: a byte for integer codes, else a float of their type. */
void panel_store_codes(const matrix_layout *layout, uint8_t *panel, uint32_t row, const void *codes);
