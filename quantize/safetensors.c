#include "quantize/safetensors.h"

#include "common/wrong_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000, LENGTH_BYTES = 8, MAX_NAME_BYTES = 1000 };

static bool check_start(const char *start, uint64_t length, uint64_t file_size, qerror *err) {
    if (length >= 2 && length <= MAX_HEADER_BYTES && length + LENGTH_BYTES <= file_size) return true;
    if (length > UINT32_MAX || start[LENGTH_BYTES] != '{')
        return check_file_kind(start, file_size, "tensors", err) &&
               fail(err, "not a file of tensors in a format that qpack reads, or one that was cut short");
    if (length > MAX_HEADER_BYTES)
        return fail(err, "the header is over the limit of %s", text_of_bytes(MAX_HEADER_BYTES).text);
    return fail(err, "the file was cut short in its header; download it again");
}

static bool read_entry(const cJSON *entry, source_tensor *tensor, qerror *err) {
    const char *type = "";
    if (!json_need_text(entry, "dtype", &type, err) ||
        !shape_from_json(json_member(entry, "shape"), &tensor->shape, err))
        return false;
    tensor->type = dtype_named(type);
    if (!tensor->type) return fail(err, "the dtype %s is not implemented", type);
    const cJSON *range = json_member(entry, "data_offsets");
    if (!cJSON_IsArray(range) || cJSON_GetArraySize(range) != 2 || !json_is_count(range->child, JSON_MAX_INTEGER) ||
        !json_is_count(range->child->next, JSON_MAX_INTEGER))
        return fail(err, "\"data_offsets\" must be two whole numbers");
    tensor->offset = (uint64_t)range->child->valuedouble;
    tensor->bytes = tensor->shape.elements * tensor->type->bytes;
    return tensor->offset + tensor->bytes == (uint64_t)range->child->next->valuedouble ||
           fail(err, "\"data_offsets\" do not span the %" PRIu64 " bytes of its shape %s", tensor->bytes,
                text_of_shape(&tensor->shape).text);
}

static int compare_places(const void *a, const void *b) {
    const source_tensor *first = a, *second = b;
    if (first->offset != second->offset) return first->offset < second->offset ? -1 : 1;
    if (first->bytes != second->bytes) return first->bytes < second->bytes ? -1 : 1;
    return strcmp(first->name, second->name);
}

static bool check_coverage(source_tensor *tensors, size_t count, uint64_t start, uint64_t file_size, qerror *err) {
    qsort(tensors, count, sizeof *tensors, compare_places);
    uint64_t end = start;
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].offset != end) return fail(err, "tensor %s overlaps another or follows a gap", tensors[i].name);
        end += tensors[i].bytes;
    }
    return end == file_size ||
           fail(err, "the file %s: it has %" PRIu64 " bytes, and its header describes %" PRIu64 "; download it again",
                file_size < end ? "was cut short" : "is too long", file_size, end);
}

static bool read_entries(const cJSON *header, const input_file *file, uint64_t data_start, arena *names,
                         source_list *tensors, qerror *err) {
    size_t first = tensors->count, most = first + (size_t)cJSON_GetArraySize(header);
    if (most > MAX_TENSORS) return fail(err, "more than %d tensors", MAX_TENSORS);
    tensors->items = must_reserve(tensors->items, &tensors->capacity, most, sizeof *tensors->items);
    const cJSON *entry;
    cJSON_ArrayForEach(entry, header) {
        if (strcmp(entry->string, "__metadata__") == 0) continue;
        if (strlen(entry->string) > MAX_NAME_BYTES)
            return fail(err, "a tensor's name is longer than %d bytes: %.40s...", MAX_NAME_BYTES, entry->string);
        source_tensor *tensor = &tensors->items[tensors->count++];
        *tensor = (source_tensor){.name = arena_format(names, "%s", entry->string), .file = file};
        if (!read_entry(entry, tensor, err)) return fail_in(err, "tensor %s", tensor->name);
        tensor->offset += data_start;
    }
    return check_coverage(tensors->items + first, tensors->count - first, data_start, file->size, err);
}

/* torchao's are texts that hold JSON, one for each tensor of the state dict. Others may use the metadata for anything.
 */
static void add_descriptions(const cJSON *metadata, cJSON *descriptions) {
    for (const cJSON *entry = json_member(metadata, "tensor_names") ? metadata->child : NULL; entry;
         entry = entry->next) {
        qerror ignored;
        cJSON *parsed =
            cJSON_IsString(entry) ? json_parse(entry->valuestring, strlen(entry->valuestring), &ignored) : NULL;
        if (json_member(parsed, "_data"))
            cJSON_AddItemToObject(descriptions, entry->string, parsed);
        else
            cJSON_Delete(parsed);
    }
}

bool safetensors_read(const input_file *file, arena *names, source_list *tensors, cJSON *descriptions, qerror *err) {
    char start[TELLING_BYTES] = "";
    uint64_t length;
    if (!input_read(file, 0, start, MIN_OF(file->size, sizeof start), err)) return false;
    memcpy(&length, start, sizeof length);
    if (!check_start(start, length, file->size, err)) return fail_in(err, "%s", file->path);
    char *text = must_alloc(length, 1);
    bool ok = input_read(file, LENGTH_BYTES, text, length, err);
    if (ok) {
        cJSON *header = json_parse_tensors(text, length, MAX_TENSORS, err);
        ok = header && (cJSON_IsObject(header) || fail(err, "the header is not a JSON object")) &&
             read_entries(header, file, LENGTH_BYTES + length, names, tensors, err);
        if (!ok) error_add_context(err, "%s", file->path);
        if (ok && descriptions) add_descriptions(json_member(header, "__metadata__"), descriptions);
        cJSON_Delete(header);
    }
    free(text);
    return ok;
}
