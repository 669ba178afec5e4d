#include "format/export/roles.h"

#include "format/decoder_section.h"

typedef struct {
    const qtensor *tensors;
    tensor_use *uses;
} marker;

static void mark_stack(marker all, const linear_stack *stack, export_role role) {
    for (uint32_t i = 0; i < stack->count; i++)
        all.uses[stack->parts[i].weight - all.tensors] = (tensor_use){role, stack->parts[0].weight};
}

static void mark_layer(marker all, const decoder_layer *layer) {
    for (stage_role stage = 0; stage < LAYER_STAGES; stage++)
        mark_stack(all, &layer->stages[stage].linear, EXPORT_LINEAR);
    mark_stack(all, &layer->mixture.router, EXPORT_SIDE);
    for (uint32_t i = 0; i < layer->mixture.count; i++) {
        mark_stack(all, &layer->mixture.experts[i].in, EXPORT_EXPERT);
        mark_stack(all, &layer->mixture.experts[i].out, EXPORT_EXPERT);
    }
}

static void mark_network(marker all, const decoder *network, size_t used_tensors) {
    for (size_t i = 0; i < used_tensors; i++)
        all.uses[i].role = EXPORT_VALUES;
    for (uint32_t i = 0; i < network->shape.layers; i++)
        mark_layer(all, &network->layers[i]);
    mark_stack(all, &network->embedding_projection.linear, EXPORT_SIDE);
    mark_stack(all, &network->head_projection.linear, EXPORT_SIDE);
    if (network->head.linear.parts[0].weight != network->token_embedding)
        mark_stack(all, &network->head.linear, EXPORT_HEAD);
}

static bool check_is_in_hub_layout(const decoder *network, qerror *err) {
    const qtensor *queries = network->layers[0].stages[STAGE_QKV].linear.parts[0].weight;
    return !queries->source_order.paired_heads ||
           fail(err,
                "%s is in Meta's layout, in which no loader takes quantized layers; pack the model's Hugging Face "
                "checkpoint, or export --as float",
                queries->name);
}

bool export_find_roles(const qfile *file, tensor_use *uses, qerror *err) {
    if (!qfile_has_section(file, SECTION_DECODER))
        return fail(err, "%s: the model's family is unknown, and so are its linear layers; export it --as float",
                    qfile_path(file));
    cJSON *section = qfile_read_json(file, SECTION_DECODER, err);
    if (!section) return false;
    decoder network = {0};
    size_t count, used = 0;
    bool ok =
        (decoder_from_json(&network, section, file, &used, err) || fail_in(err, "section \"" SECTION_DECODER "\"")) &&
        check_is_in_hub_layout(&network, err);
    if (ok) mark_network((marker){qfile_tensors(file, &count), uses}, &network, used);
    decoder_free(&network);
    cJSON_Delete(section);
    return ok || fail_in(err, "%s", qfile_path(file));
}
