#include "runtime/network_plan.h"

#include "common/memory.h"

#include <stdlib.h>

typedef struct {
    const model *source;
    backend *device;
    qerror *err;
} loader;

/* Leaves *vector NULL if there is no tensor. */
static bool load_vector(const loader *in, const qtensor *tensor, bool adds_one, const float **vector) {
    if (!tensor) return true;
    const backend_ops *ops = in->device->ops;
    size_t count = tensor->shape.elements;
    float *values = must_alloc(count, sizeof *values), *loaded = NULL;
    if (qfile_read_floats(in->source->file, tensor, values, in->err)) loaded = ops->alloc(in->device, count, in->err);
    for (size_t i = 0; adds_one && i < count; i++)
        values[i] += 1;
    if (loaded) ops->upload(in->device, loaded, values, count);
    free(values);
    *vector = loaded;
    return loaded != NULL;
}

static bool load_norm(const loader *in, const decoder_module *norm, norm_vectors *out) {
    return load_vector(in, norm->weight, in->source->network.shape.norm_adds_one, &out->gain) &&
           load_vector(in, norm->bias, false, &out->bias);
}

projection unbiased_projection(const linear_stack *stack, norm_vectors norm, output_mode output) {
    projection what = {norm, stack->count, .output = output};
    for (uint32_t i = 0; i < stack->count; i++)
        what.parts[i] = (linear_part){stack->parts[i].weight, NULL, stack->parts[i].slice};
    return what;
}

static bool load_projection(const loader *in, const decoder_stage *stage, output_mode output, projection *out) {
    *out = unbiased_projection(&stage->linear, (norm_vectors){0}, output);
    for (uint32_t i = 0; i < out->count; i++)
        if (!load_vector(in, stage->linear.parts[i].bias, false, &out->parts[i].bias)) return false;
    return load_norm(in, &stage->norm, &out->norm);
}

static output_mode output_of(const decoder_shape *shape, const decoder_stage *stage, stage_role role) {
    if (role == STAGE_MLP_IN) return shape->gated_mlp ? OUTPUT_GATE : OUTPUT_ACTIVATE;
    return role == STAGE_QKV || stage->output_norm.weight ? OUTPUT_STORE : OUTPUT_ADD;
}

static bool load_layer(const loader *in, const decoder_layer *layer, layer_plan *plan) {
    for (stage_role role = 0; role < LAYER_STAGES; role++) {
        const decoder_stage *stage = &layer->stages[role];
        stage_plan *out = &plan->stages[role];
        if (!load_projection(in, stage, output_of(&in->source->network.shape, stage, role), &out->what) ||
            !load_norm(in, &stage->output_norm, &out->output_norm) || !load_norm(in, &stage->sum_norm, &out->sum_norm))
            return false;
    }
    plan->mixture = &layer->mixture;
    plan->router = unbiased_projection(&layer->mixture.router, plan->stages[STAGE_MLP_IN].what.norm, OUTPUT_STORE);
    plan->attention = (attention_form){.window = layer->attention.window, .rope = layer->attention.rope};
    return load_norm(in, &layer->attention.query_norm, &plan->attention.query_norm) &&
           load_norm(in, &layer->attention.key_norm, &plan->attention.key_norm);
}

bool network_plan_load(network_plan *plan, const model *source, backend *device, qerror *err) {
    const decoder *network = &source->network;
    const loader in = {source, device, err};
    *plan = (network_plan){.layers = must_alloc(network->shape.layers, sizeof *plan->layers)};
    for (uint32_t i = 0; i < network->shape.layers; i++)
        if (!load_layer(&in, &network->layers[i], &plan->layers[i])) return false;
    return load_projection(&in, &network->embedding_projection, OUTPUT_STORE, &plan->embedding_projection) &&
           load_projection(&in, &network->head_projection, OUTPUT_STORE, &plan->head_projection) &&
           load_projection(&in, &network->head, network->shape.logit_cap > 0 ? OUTPUT_CAP : OUTPUT_STORE, &plan->head);
}

void network_plan_free(network_plan *plan) {
    free(plan->layers);
}
