#include "quantize/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000, LENGTH_BYTES = 8 };

/* What people most often have in place of the file that they wanted. */
static bool refuse_other_format(const char start[LENGTH_BYTES + 1], qerror *err) {
    static const struct {
        const char *magic, *advice;
    } formats[] = {
        {"version ", "a Git LFS pointer; run git lfs pull"},
        {"GGUF", "a GGUF file; qpack starts from the original checkpoint"},
        {"PK\3\4", "a zip or PyTorch file where only safetensors will do"},
        {"\x89QM", "a .qm file; qinfo --export turns it back into a checkpoint"},
        {"<", "a web page; download the file again"},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (text_starts_with(start, formats[i].magic))
            return fail(err, "expected tensors, found %s", formats[i].advice);
    return fail(err, "not a file of tensors in a format that qpack reads, or one that was cut short");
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
           fail(err, "the file has %" PRIu64 " bytes, and its header describes %" PRIu64 "; download it again",
                file_size, end);
}

static bool read_entries(const cJSON *header, const input_file *file, uint64_t data_start, arena *names,
                         source_list *tensors, qerror *err) {
    size_t first = tensors->count, most = first + (size_t)cJSON_GetArraySize(header);
    if (most > MAX_TENSORS) return fail(err, "more than %d tensors", MAX_TENSORS);
    tensors->items = must_reserve(tensors->items, &tensors->capacity, most, sizeof *tensors->items);
    const cJSON *entry;
    cJSON_ArrayForEach(entry, header) {
        if (strcmp(entry->string, "__metadata__") == 0) continue;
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
    char start[LENGTH_BYTES + 1] = "";
    uint64_t length;
    if (!input_read(file, 0, start, MIN_OF(file->size, sizeof start), err)) return false;
    memcpy(&length, start, sizeof length);
    if (length < 2 || length > MAX_HEADER_BYTES || length + LENGTH_BYTES > file->size) {
        start[LENGTH_BYTES] = '\0';
        return refuse_other_format(start, err) || fail_in(err, "%s", file->path);
    }
    char *text = must_alloc(length, 1);
    bool ok = input_read(file, LENGTH_BYTES, text, length, err);
    if (ok) {
        cJSON *header = json_parse(text, length, err);
        ok = header && (cJSON_IsObject(header) || fail(err, "the header is not a JSON object")) &&
             read_entries(header, file, LENGTH_BYTES + length, names, tensors, err);
        if (!ok) error_add_context(err, "%s", file->path);
        if (ok && descriptions) add_descriptions(json_member(header, "__metadata__"), descriptions);
        cJSON_Delete(header);
    }
    free(text);
    return ok;
}
