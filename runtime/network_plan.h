/* A model's network in a back end's terms, with its norms and biases in that back end's memory. */
#pragma once

#include "runtime/backend.h"
#include "runtime/model.h"

typedef struct {
    projection what;
    norm_vectors output_norm, sum_norm; /* as in decoder_stage */
} stage_plan;

typedef struct {
    stage_plan stages[LAYER_STAGES];
    attention_form attention;
    const expert_mixture *mixture;
    projection router;
} layer_plan;

typedef struct {
    projection embedding_projection, head_projection, head; /* the first two may have no parts */
    layer_plan *layers;
} network_plan;

/* Free the plan either way. */
bool network_plan_load(network_plan *plan, const model *source, backend *device, qerror *err);
void network_plan_free(network_plan *plan);

/* Experts are planned as they are chosen, which takes no loading. */
projection unbiased_projection(const linear_stack *stack, norm_vectors norm, output_mode output);
