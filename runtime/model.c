#include "runtime/model.h"

#include "format/decoder_section.h"

static bool refuse_family(const qfile *file, qerror *err) {
    buffer architecture = {0};
    if (qfile_read_architecture(file, &architecture, err))
        error_set(err,
                  "%s: qrun cannot run the architecture \"%s\"; qinfo --export writes the weights for transformers",
                  qfile_path(file), architecture.data);
    buffer_free(&architecture);
    return false;
}

bool model_open(model *self, const char *path, qerror *err) {
    *self = (model){.file = qfile_open(path, err)};
    if (!self->file) return false;
    if (!qfile_has_section(self->file, SECTION_DECODER)) return refuse_family(self->file, err);
    cJSON *section = qfile_read_json(self->file, SECTION_DECODER, err);
    size_t all, used = 0;
    qfile_tensors(self->file, &all);
    bool ok = section && (decoder_from_json(&self->network, section, self->file, &used, err) ||
                          fail_in(err, "%s: section \"" SECTION_DECODER "\"", path));
    self->idle_tensors = all - used;
    cJSON_Delete(section);
    return ok;
}

void model_close(model *self) {
    decoder_free(&self->network);
    qfile_close(self->file);
    self->file = NULL;
}

static uint64_t stack_bytes(const linear_stack *stack) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < stack->count; i++)
        bytes += stack->parts[i].weight->layout.bytes;
    return bytes;
}

static uint64_t mixture_bytes(const expert_mixture *mixture) {
    uint64_t all = 0;
    for (uint32_t i = 0; i < mixture->count; i++)
        all += stack_bytes(&mixture->experts[i].in) + stack_bytes(&mixture->experts[i].out);
    return mixture->count ? stack_bytes(&mixture->router) + all / mixture->count * mixture->chosen : 0;
}

uint64_t model_bytes_per_token(const model *self) {
    const decoder *network = &self->network;
    uint64_t bytes = stack_bytes(&network->embedding_projection.linear) +
                     stack_bytes(&network->head_projection.linear) + stack_bytes(&network->head.linear);
    for (const decoder_layer *layer = network->layers; layer < network->layers + network->shape.layers; layer++) {
        for (stage_role role = 0; role < LAYER_STAGES; role++)
            bytes += stack_bytes(&layer->stages[role].linear);
        bytes += mixture_bytes(&layer->mixture);
    }
    return bytes;
}
