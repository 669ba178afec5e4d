#include "quantize/awq_plan.h"

#include <assert.h>

static bool is_quantized(const qtensor *matrix) {
    return !encoding_is_float(matrix->layout.encoding);
}

/* The last rows of the stage before, if dividing one of them divides the channels that it makes and nothing else. */
static void find_producer(const decoder *network, uint32_t layer, stage_role role, awq_input *input) {
    const decoder_shape *shape = &network->shape;
    const linear_stack *before = &network->layers[layer].stages[role - 1].linear;
    module last = before->parts[before->count - 1];
    bool passes_scales = role == STAGE_ATTENTION_OUT || shape->gated_mlp || shape->activation == ACTIVATION_RELU;
    if (!passes_scales || !is_quantized(last.weight)) return; /* floats would have to be rounded again */
    if (role == STAGE_ATTENTION_OUT) {
        input->run = shape->head_size;
        input->copies = shape->heads / shape->kv_heads;
    }
    input->producer = last;
    input->first_row = last.weight->layout.rows - input->channels / input->copies;
}

awq_input awq_stage_input(const inventory *stock, uint32_t layer, stage_role role) {
    const decoder *network = &stock->network;
    const decoder_stage *stage = layer < network->shape.layers ? &network->layers[layer].stages[role] : &network->head;
    const qtensor *first = stage->linear.parts[0].weight;
    awq_input input = {first->layout.columns, stage->linear.count, .producer = stage->norm, .run = 1, .copies = 1};
    for (uint32_t i = 0; i < input.reader_count; i++) {
        input.readers[i] = inventory_index(stock, stage->linear.parts[i].weight);
        input.uses_awq |= stock->items[input.readers[i]].scheme.awq;
        input.powers_of_two |= !is_quantized(stage->linear.parts[i].weight);
    }
    if (!input.uses_awq || first == network->token_embedding) return input;
    if (!input.producer.weight) find_producer(network, layer, role, &input);
    assert(input.producer.weight || input.reader_count == 1);
    input.home = input.producer.weight ? SCALES_IN_PRODUCER : SCALES_AT_RUN_TIME;
    return input;
}

awq_input awq_lone_input(const inventory *stock, size_t index) {
    awq_input input = {stock->tensors[index].layout.columns, 1, .readers = {index}, .run = 1, .copies = 1};
    input.uses_awq = stock->items[index].scheme.awq;
    if (input.uses_awq) input.home = SCALES_AT_RUN_TIME;
    return input;
}

static bool widen_vector(inventory *stock, const qtensor *folded, qerror *err) {
    if (!folded || folded->is_matrix) return true;
    qtensor *vector = &stock->tensors[inventory_index(stock, folded)];
    vector->type = dtype_named("F32");
    return tensor_measure(vector, err);
}

static bool make_room(inventory *stock, awq_input input, qerror *err) {
    if (input.home == SCALES_UNUSED) return true;
    if (input.home == SCALES_IN_PRODUCER)
        return widen_vector(stock, input.producer.weight, err) && widen_vector(stock, input.producer.bias, err);
    qtensor *reader = &stock->tensors[input.readers[0]];
    encoding stored = reader->layout.encoding;
    stored.column_scales = true;
    return matrix_layout_init(&reader->layout, stored, reader->layout.rows, reader->layout.columns, err) &&
           tensor_measure(reader, err);
}

bool awq_plan_storage(inventory *stock, qerror *err) {
    for (uint32_t layer = 0; layer < awq_layer_count(stock); layer++)
        for (stage_role role = 0; role < awq_stage_count(stock, layer); role++)
            if (!make_room(stock, awq_stage_input(stock, layer, role), err)) return false;
    for (size_t i = stock->network_count; i < stock->count; i++)
        if (!make_room(stock, awq_lone_input(stock, i), err)) return false;
    return true;
}

bool awq_is_used(const inventory *stock) {
    for (size_t i = 0; i < stock->count; i++)
        if (stock->items[i].scheme.awq) return true;
    return false;
}
