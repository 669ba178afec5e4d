#include "common/memory.h"
#include "format/decoder_fields.h"
#include "format/decoder_section.h"

static void add_name(cJSON *object, const char *key, const qtensor *tensor) {
    if (tensor) cJSON_AddStringToObject(object, key, tensor->name);
}

static cJSON *module_to_json(const decoder_module *source) {
    cJSON *object = must(cJSON_CreateObject());
    add_name(object, "weight", source->weight);
    add_name(object, "bias", source->bias);
    if (source->slice) cJSON_AddNumberToObject(object, "slice", source->slice);
    return object;
}

static void add_module(cJSON *object, const char *key, const decoder_module *source) {
    if (source->weight) cJSON_AddItemToObject(object, key, module_to_json(source));
}

static void add_stack(cJSON *object, const char *key, const linear_stack *stack) {
    cJSON *parts = cJSON_AddArrayToObject(object, key);
    for (uint32_t i = 0; i < stack->count; i++)
        cJSON_AddItemToArray(parts, module_to_json(&stack->parts[i]));
}

static void add_stage(cJSON *holder, const char *key, const decoder_stage *stage) {
    cJSON *object = cJSON_AddObjectToObject(holder, key);
    add_module(object, "norm", &stage->norm);
    add_stack(object, "linear", &stage->linear);
    add_module(object, "output_norm", &stage->output_norm);
    add_module(object, "sum_norm", &stage->sum_norm);
}

static cJSON *append_object(cJSON *list) {
    cJSON *object = must(cJSON_CreateObject());
    cJSON_AddItemToArray(list, object);
    return object;
}

static void fill_mixture(cJSON *object, const expert_mixture *mixture) {
    cJSON_AddNumberToObject(object, "chosen", mixture->chosen);
    cJSON_AddBoolToObject(object, "renormalizes", mixture->renormalizes);
    add_stack(object, "router", &mixture->router);
    cJSON *experts = cJSON_AddArrayToObject(object, "experts");
    for (uint32_t i = 0; i < mixture->count; i++) {
        cJSON *entry = append_object(experts);
        add_stack(entry, "in", &mixture->experts[i].in);
        add_stack(entry, "out", &mixture->experts[i].out);
    }
}

static void fill_layer(cJSON *object, const decoder_layer *layer) {
    const decoder_attention *attention = &layer->attention;
    for (stage_role role = 0; role < LAYER_STAGES; role++)
        add_stage(object, stage_names[role], &layer->stages[role]);
    if (attention->window) cJSON_AddNumberToObject(object, "window", attention->window);
    if (attention->rope != NO_ROPE) cJSON_AddNumberToObject(object, "rope", attention->rope);
    add_module(object, "query_norm", &attention->query_norm);
    add_module(object, "key_norm", &attention->key_norm);
    if (layer->mixture.count) fill_mixture(cJSON_AddObjectToObject(object, "mixture"), &layer->mixture);
}

static void add_shape(cJSON *section, const decoder_shape *shape) {
    for (const shape_field *field = shape_fields; field < shape_fields + COUNT_OF(shape_fields); field++) {
        const void *value = (const char *)shape + field->offset;
        if (field->kind == FIELD_SWITCH) cJSON_AddBoolToObject(section, field->key, *(const bool *)value);
        if (field->kind == FIELD_COUNT) cJSON_AddNumberToObject(section, field->key, *(const uint32_t *)value);
        if (field->kind == FIELD_NUMBER) cJSON_AddNumberToObject(section, field->key, *(const float *)value);
    }
    cJSON_AddStringToObject(section, "norm", norm_names[shape->norm]);
    cJSON_AddStringToObject(section, "activation", activation_names[shape->activation]);
    cJSON *ropes = cJSON_AddArrayToObject(section, "ropes");
    for (const rope_table *rope = shape->ropes; rope < shape->ropes + shape->rope_count; rope++) {
        cJSON *entry = append_object(ropes);
        cJSON_AddNumberToObject(entry, "gain", rope->gain);
        cJSON_AddItemToObject(entry, "frequencies", cJSON_CreateFloatArray(rope->frequencies, (int)shape->rope_pairs));
    }
}

cJSON *decoder_to_json(const decoder *model) {
    cJSON *section = must(cJSON_CreateObject());
    add_shape(section, &model->shape);
    add_name(section, "token_embedding", model->token_embedding);
    add_name(section, "position_embedding", model->position_embedding);
    if (model->embedding_projection.linear.count)
        add_stage(section, "embedding_projection", &model->embedding_projection);
    cJSON *layers = cJSON_AddArrayToObject(section, "layers");
    for (uint32_t i = 0; i < model->shape.layers; i++)
        fill_layer(append_object(layers), &model->layers[i]);
    if (model->head_projection.linear.count) add_stage(section, "head_projection", &model->head_projection);
    add_stage(section, "head", &model->head);
    return section;
}
