/* The scalar decoder of matrices: the reference that every kernel is held to. `matrix` points at the prefix. */
#pragma once

#include "format/encoding.h"

/* Writes the layout->columns values of one row. It reads the prefix and that row's panel, nothing else. */
void matrix_decode_row(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, float *values);
