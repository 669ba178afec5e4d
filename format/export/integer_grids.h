/* What the targets with integer zero points have in common: compressed-tensors, AWQ and GPTQ. */
#pragma once

#include "format/export/linear_layer.h"

/* GPU kernels take groups of 32, 64 and 128, so a wider one is exported as several of these. */
enum { WIDEST_KERNEL_GROUP = 128 };

/* Why the layer cannot be cut into groups that divide its rows, or NULL. */
const char *objection_to_groups(const linear_layer *layer);

/* Why the layer's values are not (code - zero) * scale, in such groups; or NULL. */
const char *objection_to_grid(const linear_layer *layer);

/* "<stem><bits>-<group><suffix>", with the layer's group if a scheme can have that. The group is left out where it
 * would not divide a row, or if the layer has none. */
short_text grid_scheme(const linear_layer *layer, const char *stem, uint32_t bits, const char *suffix);

/* Such a scheme with zero points, which keeps the layer's kind of calibration if it can. */
short_text zero_point_scheme(const linear_layer *layer, uint32_t bits);
