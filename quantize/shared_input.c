#include "quantize/shared_input.h"

#include "runtime/forward.h"

#include <assert.h>

static bool is_quantized(const qtensor *matrix) {
    return !encoding_is_float(matrix->layout.encoding);
}

decoder_module input_reader(const shared_input *input, uint32_t index) {
    if (index < input->direct_count) return input->direct[index];
    uint32_t among_experts = index - input->direct_count, parts = input->experts->in.count;
    return input->experts[among_experts / parts].in.parts[among_experts % parts];
}

static void add_readers(shared_input *input, const linear_stack *stack) {
    for (uint32_t i = 0; i < stack->count; i++) {
        input->channels = stack->parts[i].weight->layout.columns;
        input->direct[input->direct_count++] = stack->parts[i];
        input->reader_count++;
    }
}

/* The last rows of the stack before, where dividing one of them divides the channels that it makes and nothing else. */
static void produce_from(const linear_stack *before, uint32_t run, uint32_t copies, shared_input *input) {
    assert(before->count > 0);
    decoder_module last = before->parts[before->count - 1];
    if (!is_quantized(last.weight)) return; /* floats would have to be rounded again */
    input->producer = last;
    input->run = run;
    input->copies = copies;
    input->first_row = last.weight->layout.rows - input->channels / copies;
}

static void connect_second_half(const decoder_shape *shape, const linear_stack *first, const linear_stack *second,
                                shared_input *input) {
    add_readers(input, second);
    if (first->count && (shape->gated_mlp || shape->activation == ACTIVATION_RELU)) produce_from(first, 1, 1, input);
}

static void connect_stage(const decoder_stage *stage, shared_input *input) {
    add_readers(input, &stage->linear);
    input->producer = stage->norm;
}

static void connect(const decoder_shape *shape, const decoder_layer *layer, uint32_t index, shared_input *input) {
    const decoder_stage *stages = layer->stages;
    const expert_mixture *mixture = &layer->mixture;
    if (index >= FIRST_EXPERT_INPUT) {
        const expert *own = &mixture->experts[index - FIRST_EXPERT_INPUT];
        connect_second_half(shape, &own->in, &own->out, input);
    } else if (index == STAGE_MLP_OUT)
        connect_second_half(shape, &stages[STAGE_MLP_IN].linear, &stages[index].linear, input);
    else
        connect_stage(&stages[index], input);
    if (index == STAGE_ATTENTION_OUT)
        produce_from(&stages[STAGE_QKV].linear, shape->head_size, shape->heads / shape->kv_heads, input);
    if (index != STAGE_MLP_IN || !mixture->count) return;
    add_readers(input, &mixture->router);
    input->experts = mixture->experts;
    input->reader_count += mixture->count * mixture->experts->in.count;
}

static bool keeps_codes(const inventory *stock, const qtensor *tensor) {
    return tensor && stock->items[inventory_index(stock, tensor)].keeps_codes;
}

/* Kept codes cannot be rescaled, be they the producer's or a reader's. */
static void find_home(const inventory *stock, shared_input *input) {
    bool can_fold = input->producer.weight && !keeps_codes(stock, input->producer.weight);
    for (uint32_t i = 0; i < input->reader_count; i++) {
        const qtensor *reader = input_reader(input, i).weight;
        scheme chosen = stock->items[inventory_index(stock, reader)].scheme;
        can_fold &= !keeps_codes(stock, reader);
        input->uses_awq |= chosen.awq;
        input->uses_gptq |= chosen.gptq;
        input->has_open_scheme |= chosen.is_open;
        input->powers_of_two |= !is_quantized(reader);
    }
    if (!input->uses_awq || input->direct[0].weight == stock->network.token_embedding) return;
    input->home = can_fold ? SCALES_IN_PRODUCER : input->reader_count == 1 ? SCALES_AT_RUN_TIME : SCALES_UNUSED;
}

uint32_t layer_input_count(const inventory *stock, uint32_t layer) {
    const decoder *network = &stock->network;
    return layer < network->shape.layers ? FIRST_EXPERT_INPUT + network->layers[layer].mixture.count : 1;
}

shared_input layer_input(const inventory *stock, uint32_t layer, uint32_t index) {
    const decoder *network = &stock->network;
    shared_input input = {.run = 1, .copies = 1};
    if (layer < network->shape.layers)
        connect(&network->shape, &network->layers[layer], index, &input);
    else
        connect_stage(decoder_last_stage(network), &input);
    find_home(stock, &input);
    return input;
}

shared_input lone_input(const inventory *stock, size_t index, uint32_t slice) {
    shared_input input = {.run = 1, .copies = 1};
    add_readers(&input, &(linear_stack){1, {{&stock->tensors[index], NULL, slice}}});
    find_home(stock, &input);
    return input;
}

static bool widen_vector(inventory *stock, const qtensor *folded, qerror *err) {
    if (!folded || folded->is_matrix) return true;
    qtensor *vector = &stock->tensors[inventory_index(stock, folded)];
    vector->type = dtype_named("F32");
    return tensor_measure(vector, err);
}

static bool make_room(inventory *stock, shared_input input, qerror *err) {
    if (input.home == SCALES_UNUSED) return true;
    if (input.home == SCALES_IN_PRODUCER)
        return widen_vector(stock, input.producer.weight, err) && widen_vector(stock, input.producer.bias, err);
    qtensor *reader = &stock->tensors[inventory_index(stock, input.direct[0].weight)];
    encoding stored = reader->layout.encoding;
    stored.column_scales = true;
    return matrix_layout_init(&reader->layout, stored, reader->layout.rows, reader->layout.columns, err) &&
           tensor_measure(reader, err);
}

bool awq_plan_storage(inventory *stock, qerror *err) {
    for (uint32_t layer = 0; layer < layers_and_head(stock); layer++)
        for (uint32_t i = 0; i < layer_input_count(stock, layer); i++)
            if (!make_room(stock, layer_input(stock, layer, i), err)) return false;
    for (size_t i = stock->network_count; i < stock->count; i++)
        if (!make_room(stock, lone_input(stock, i, 0), err)) return false;
    return true;
}
