#include "quantize/import/import.h"

#include "quantize/import/importer.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *method; /* the quant_method */
    bool (*import)(importer *self);
    const char *own_file; /* that held its settings before config.json did */
} library;

static const library libraries[] = {
    {"awq", import_awq, "quant_config.json"},
    {"bitsandbytes", import_bitsandbytes, NULL},
    {"compressed-tensors", import_compressed_tensors, NULL},
    {"fp8", import_fp8, NULL},
    {"gptq", import_gptq, "quantize_config.json"},
    {"quanto", import_quanto, NULL},
    {"torchao", import_torchao, NULL},
};

#define METHODS "awq, bitsandbytes, compressed-tensors, fp8, gptq, quanto or torchao"

static bool has_tensor_like(const checkpoint *source, const char *part) {
    for (size_t i = 0; i < source->tensors.count; i++)
        if (strstr(source->tensors.items[i].name, part)) return true;
    return false;
}

/* Not every library names itself. NULL if nothing points to one. */
static const char *method_of(const importer *self) {
    if (json_member(self->config, "quant_method")) return json_text(self->config, "quant_method");
    if (json_member(self->config, "load_in_4bit") || json_member(self->config, "load_in_8bit")) return "bitsandbytes";
    if (self->config) return NULL;
    for (const cJSON *entry = self->source->descriptions->child; entry; entry = entry->next)
        if (json_member(entry, "_type")) return "torchao";
    if (has_tensor_like(self->source, ".weight._")) return "quanto";
    for (size_t i = 0; i < COUNT_OF(libraries); i++)
        if (libraries[i].own_file && checkpoint_file(self->source, libraries[i].own_file) &&
            has_tensor_like(self->source, ".qweight"))
            return libraries[i].method;
    return NULL;
}

static bool run_library(importer *self, const library *chosen) {
    cJSON *own_config = NULL;
    bool ok = true;
    if (!self->config && chosen->own_file) {
        ok = checkpoint_read_json(self->source, chosen->own_file, &own_config, self->err);
        self->config = own_config;
        self->where = chosen->own_file;
    }
    self->source->quantized_by = chosen->method;
    ok = ok && chosen->import(self);
    cJSON_Delete(own_config);
    return ok;
}

static bool import_weights(importer *self) {
    const char *method = method_of(self);
    for (size_t i = 0; method && i < COUNT_OF(libraries); i++)
        if (strcmp(method, libraries[i].method) == 0) return run_library(self, &libraries[i]);
    return !self->config || refuse_setting(self, "quant_method", json_member(self->config, "quant_method"), METHODS);
}

static bool looks_quantized(const source_tensor *tensor) {
    static const char *const endings[] = {
        ".qweight",   ".qzeros", ".weight_packed", ".weight_scale", ".weight_zero_point",
        "_scale_inv", ".SCB",    ".absmax",        "_qdata",        "._data"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with(tensor->name, endings[i])) return true;
    bool is_weight = text_ends_with(tensor->name, ".weight") || text_starts_with(tensor->type->name, "F8_");
    return strstr(tensor->name, ".weight.quant_state") ||
           (is_weight && tensor->shape.rank >= 2 && tensor->type->bytes == 1);
}

static bool check_all_is_explained(const importer *self) {
    const checkpoint *source = self->source;
    bool has_weights = false;
    for (size_t i = 0; i < source->tensors.count; i++) {
        const source_tensor *tensor = &source->tensors.items[i];
        has_weights |= self->made[i].coded != NULL;
        if (self->is_part[i] || !looks_quantized(tensor)) continue;
        if (source->quantized_by)
            return fail(self->err,
                        "the tensor %s (%s) looks quantized, but belongs to no weight that qpack reads as %s",
                        tensor->name, tensor->type->name, source->quantized_by);
        return fail(self->err,
                    "the tensor %s (%s) looks quantized, but no config.json has a quantization_config that says how; "
                    "restore that, or pack the float checkpoint",
                    tensor->name, tensor->type->name);
    }
    return has_weights || !source->quantized_by ||
           fail(self->err, "%s says %s, but no weight is quantized that way; if all are floats, remove it", self->where,
                source->quantized_by);
}

static void replace_parts(const importer *self) {
    checkpoint *source = self->source;
    size_t count = source->tensors.count;
    source->stored = source->tensors.items;
    source->tensors = (source_list){must_alloc(count, sizeof(source_tensor)), .capacity = count};
    for (size_t i = 0; i < count; i++)
        if (self->made[i].coded || !self->is_part[i])
            source->tensors.items[source->tensors.count++] = self->made[i].coded ? self->made[i] : source->stored[i];
}

bool import_quantized_weights(checkpoint *source, qerror *err) {
    importer self = {source,
                     json_member(source->config, "quantization_config"),
                     "config.json: quantization_config",
                     .is_part = must_alloc(source->tensors.count, sizeof(bool)),
                     .made = must_alloc(source->tensors.count, sizeof(source_tensor)),
                     .err = err};
    bool ok = import_weights(&self) && check_all_is_explained(&self);
    if (ok && source->quantized_by) replace_parts(&self);
    free(self.is_part);
    free(self.made);
    return ok || fail_in(err, "%s", source->folder);
}
