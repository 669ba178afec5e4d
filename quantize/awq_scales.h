/* AWQ's scale search (Lin et al., 2023). Multiplying a column by a scale, and dividing its input by the same, makes the
 * column's rounding matter less and widens the grid of every group that it is in. */
#pragma once

#include "quantize/input_stats.h"
#include "quantize/shared_input.h"

/* Writes the scale of each channel. No channel of `stats` is dead. */
bool awq_search_scales(const inventory *stock, const shared_input *input, const input_stats *stats, float *scales,
                       qerror *err);
