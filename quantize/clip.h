/* AWQ's clip search: the grid for a group of weights that changes the layer's output least. With e the errors of the
 * group and C the covariance of its inputs, the mean squared change is eᵀ C e. */
#pragma once

#include "quantize/input_stats.h"

typedef struct {
    const host_math *math;
    uint32_t group;   /* columns */
    float *triangles; /* for each group, [group, group]: C below the diagonal, with what lies above added to it */
} clip_metric;

/* For a matrix whose columns are multiplied by `column_factors`, which may be NULL. No channel of `input` is dead. */
clip_metric clip_metric_make(const host_math *math, const input_stats *input, const float *column_factors,
                             uint32_t group);
void clip_metric_free(clip_metric *metric);

/* Never worse than the grid that reaches every weight. With `tries_hqq`, HQQ's offsets compete too. */
grid clip_search(const clip_metric *metric, size_t group_index, weight_group weights, grid_form form, bool tries_hqq);
