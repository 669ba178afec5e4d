/* Checkpoints, configs and rules. Whatever qpack writes from them must open. */
#include "format/export/export.h"
#include "tests/fuzz/targets.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <math.h>

static void pack_and_use(const char *location, const char *scheme_text, const cJSON *map, const char *activations) {
    qerror err;
    scheme fallback;
    rule_set rules = {0};
    packer job = {0};
    scheme_parse(scheme_text, &fallback, &err);
    const pack_request request = {&rules, .fallback = &fallback, .has_activations = activations};
    const char *path = put_file("out.qm", NULL, 0);
    bool is_packed = (!cJSON_IsObject(map) || rules_from_json(&rules, map, &err)) &&
                     pack_plan(&job, location, &request, &err) &&
                     inventory_source_bytes(&job.stock, 0, job.stock.count) <= MOST_WEIGHT_BYTES &&
                     pack_write(&job, path, &(pack_options){.activations = activations}, &err);
    pack_free(&job);
    rules_free(&rules);
    if (is_packed) promise(use_packed_file(path, false, &err), &err);
}

void fuzz_weights_file(span input) {
    fresh_folder();
    pack_and_use(put_file("weights", input.data, input.size), "int8wo", NULL, NULL);
}

/* A shape alone stands for floats. Elements are the whole "values" in turn, else small floats or arbitrary codes. */
static bool append_tensor(const cJSON *entry, qtensor *tensor, buffer *data) {
    qerror err;
    size_t start = data->size;
    *tensor = (qtensor){entry->string, .type = dtype_named("U8")};
    if (json_member(entry, "json")) {
        append_value(data, json_member(entry, "json"));
        tensor->shape = shape_of(data->size - start, 0, 0);
        return true;
    }
    tensor->type = dtype_named(json_text(entry, "dtype") ? json_text(entry, "dtype") : "BF16");
    if (!tensor->type ||
        !shape_from_json(cJSON_IsArray(entry) ? entry : json_member(entry, "shape"), &tensor->shape, &err) ||
        start + tensor->shape.elements * tensor->type->bytes > MOST_WEIGHT_BYTES)
        return false;
    size_t bytes = tensor->shape.elements * tensor->type->bytes;
    char *elements = memset(buffer_extend(data, bytes), 0x3c, bytes);
    const cJSON *values = json_member(entry, "values"), *value = NULL;
    for (size_t at = 0; values && values->child && at < bytes; at += tensor->type->bytes) {
        value = value && value->next ? value->next : values->child;
        memcpy(elements + at, &(int64_t){llrint(value->valuedouble)}, tensor->type->bytes);
    }
    return true;
}

/* safetensors' metadata holds only strings. */
static void add_metadata(buffer *header, const cJSON *metadata) {
    cJSON *entries = parse_object(span_slice(span_of_buffer(header), sizeof(uint64_t), header->size));
    for (const cJSON *entry = cJSON_IsObject(metadata) ? metadata->child : NULL; entry; entry = entry->next) {
        buffer text = {0};
        append_value(&text, entry);
        cJSON_AddStringToObject(entries->child, entry->string, text.data);
        buffer_free(&text);
    }
    buffer_truncate(header, sizeof(uint64_t));
    json_append_and_delete(header, entries);
    memcpy(header->data, &(uint64_t){header->size - sizeof(uint64_t)}, sizeof(uint64_t));
}

/* NULL unless `listed` describes tensors. */
static const char *put_tensors(const char *name, const cJSON *listed, const cJSON *metadata) {
    qtensor *tensors = must_alloc((size_t)cJSON_GetArraySize(listed), sizeof *tensors);
    buffer file = {0}, data = {0};
    size_t count = 0;
    const char *path = NULL;
    bool ok = cJSON_IsObject(listed);
    for (const cJSON *entry = ok ? listed->child : NULL; ok && entry; entry = entry->next)
        ok = append_tensor(entry, &tensors[count++], &data);
    if (ok) {
        export_safetensors_header(tensors, count, &file);
        if (metadata) add_metadata(&file, metadata);
        buffer_append(&file, data.data, data.size);
        path = put_file(name, file.data, file.size);
    }
    buffer_free(&data);
    buffer_free(&file);
    free(tensors);
    return path;
}

void fuzz_checkpoint(span input) {
    cJSON *all = parse_object(input);
    const char *folder = fresh_folder();
    buffer config = {0};
    if (json_member(all, "config")) append_value(&config, json_member(all, "config"));
    if (put_tensors(config.data ? "model.safetensors" : "consolidated.safetensors", json_member(all, "tensors"),
                    json_member(all, "metadata"))) {
        put_file("config.json", config.data, config.size);
        put_files(json_member(all, "files"));
        pack_and_use(folder, "none", json_member(all, "rules"),
                     put_tensors("activations", json_member(all, "activations"), NULL));
    }
    buffer_free(&config);
    cJSON_Delete(all);
}

void fuzz_rules(span input) {
    static const char *model;
    if (!model) model = tiny_model_save(tiny_model_make(TINY_TIED_LLAMA), scratch_path("ruled"), 1);
    qerror err;
    rule_set rules;
    packer job = {0};
    fresh_folder();
    if (rules_read(&rules, put_file("rules.json", input.data, input.size), &err) &&
        pack_plan(&job, model, &(pack_request){.rules = &rules}, &err))
        promise(pack_estimate(&job, &err), &err);
    pack_free(&job);
    rules_free(&rules);
}
