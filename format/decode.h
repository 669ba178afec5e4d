/* The scalar decoder of matrices: the reference that every kernel is held to. `matrix` points at the prefix. */
#pragma once

#include "format/encoding.h"

/* Writes the layout->columns values of one row. It reads the prefix and that row's panel, nothing else. */
void matrix_decode_row(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, float *values);

/* A row's codes as they are stored, a byte for each column. They are not floats of 16 or 32 bits. */
void matrix_read_codes(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, uint8_t *codes);

typedef struct {
    float scale, offset;
} group_scale;

group_scale matrix_group_scale(const matrix_layout *layout, const uint8_t *matrix, uint32_t row, uint32_t group);
