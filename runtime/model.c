#include "runtime/model.h"

static const qtensor *find_in_file(const void *file, const char *name) {
    return qfile_find_tensor(file, name);
}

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
    bool ok = section && (decoder_from_json(&self->network, section, find_in_file, self->file, err) ||
                          fail_in(err, "%s: section \"" SECTION_DECODER "\"", path));
    cJSON_Delete(section);
    return ok;
}

void model_close(model *self) {
    decoder_free(&self->network);
    qfile_close(self->file);
    self->file = NULL;
}

static uint64_t stage_bytes(const decoder_stage *stage) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < stage->linear.count; i++)
        bytes += stage->linear.parts[i].weight->bytes;
    return bytes;
}

uint64_t model_bytes_per_token(const model *self) {
    uint64_t bytes = stage_bytes(&self->network.head);
    for (uint32_t layer = 0; layer < self->network.shape.layers; layer++)
        for (stage_role role = 0; role < LAYER_STAGES; role++)
            bytes += stage_bytes(&self->network.layers[layer].stages[role]);
    return bytes;
}
