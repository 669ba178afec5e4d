/* How large a planned file will be, and how much of a given size is left for its tensors. */
#pragma once

#include "quantize/pack.h"

/* Places the tensors. The job's writer stays as it is. */
bool size_budget_estimate(packer *job, uint64_t *file_bytes, qerror *err);

/* Sets the job's data_budget from its goal, while each open item has its fewest bits. Fails, and gives the least that
 * is possible, if even those do not fit. */
bool size_budget_find(packer *job, qerror *err);
