/* The block Hadamard transform of a rotated matrix (SPEC.md, "Rotation"). It is orthogonal, so a row and an input that
 * are both rotated have the product that they had before. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ROTATION_COLUMNS = 128 };

/* Whether a column changes its sign first, which keeps a row's mean from gathering in one place. These are macros so
 * that device code can use them. */
#define ROTATION_FLIPS(column) (((column) & 64 ? 0x13198a2e03707344U : 0x243f6a8885a308d3U) >> (column) % 64 & 1)
#define ROTATION_GAIN 0.70710678F /* of each butterfly */

extern const float rotation_signs[ROTATION_COLUMNS]; /* the same, as -1 and 1 */

void rotate_row(float *values, size_t columns);
void unrotate_row(float *values, size_t columns);
