/* Double quantization of a table's scales (Dettmers et al., QLoRA, 2023), with bitsandbytes' constants. */
#pragma once

#include "format/encoding.h"

/* Writes a nested_scales and the second-level scales that follow it, for the exact scales of all groups. */
void nested_scales_fit(const float *scales, size_t count, void *nested);

/* Writes the bytes that come nearest to the scales of consecutive groups, and replaces each scale by what its byte
 * decodes to. */
void nested_scales_round(const void *nested, size_t first_group, size_t count, float *scales, uint8_t *codes);
