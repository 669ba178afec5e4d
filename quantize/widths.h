/* Shares a number of bytes out among the items whose scheme is open, so that the sum of their losses is least. */
#pragma once

#include "quantize/inventory.h"

/* What an open item has before that: the smallest that it can get. */
scheme widths_first_scheme(void);

/* Gives each open item its bits, so that all items take no more than `data_bytes`, which the fewest bits must allow.
 * `sensitivities` is NULL, or as survey_sensitivities() leaves it. An item that it does not cover counts as typical. */
bool widths_choose(inventory *stock, const double *sensitivities, uint64_t data_bytes, qerror *err);

/* For an open item. */
bool widths_set(inventory *stock, size_t index, uint32_t bits, qerror *err);
