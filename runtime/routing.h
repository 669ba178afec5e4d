/* Chooses each row's experts, and sorts the rows by expert so that each expert's weights are read once for a batch. A
 * row has a place in that order for each of its experts. */
#pragma once

#include "runtime/backend.h"

typedef struct {
    float *logits;      /* [rows, experts]: the router's, which the caller fills in */
    uint32_t *starts;   /* each expert's first place, and then the end of the last one's */
    row_share *sources; /* the row at each place, rising within an expert */
    row_share *results; /* [rows, chosen]: a row's places and their weights, from its best expert down */
} routing;

routing routing_make(const decoder_shape *shape, size_t max_rows);
void routing_free(routing *routes);

/* Of equal logits the first wins. A NaN gives valid places, and NaN as the weights. */
void routing_choose(routing *routes, const expert_mixture *mixture, uint32_t rows);

/* How many of an expert's rows come before `row` in the batch. */
uint32_t routing_rows_before(const routing *routes, uint32_t expert_index, uint32_t row);
