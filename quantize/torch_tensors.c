#include "quantize/torch_tensors.h"

#include "quantize/torch_archive.h"
#include "quantize/torch_names.h"

#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>

#define COMPILED_PREFIX "_orig_mod." /* which torch.compile() puts before every name */

enum {
    MAX_WRAPPERS = 4, /* dicts round the state dict, and calls round a tensor */
    MAX_DESCRIPTION_DEPTH = 12,
    MAX_DESCRIPTION_VALUES = 256, /* values may be shared, so a short pickle can describe very many */
    MAX_REPEATED_BYTES = 1 << 28  /* an expanded tensor repeats its storage, and could fill a disk from a few bytes */
};

/* The arguments of the functions that rebuild a tensor. The first version ends before REQUIRES_GRAD. */
enum { STORAGE, FIRST_ELEMENT, SIDES, STRIDES, REQUIRES_GRAD, HOOKS, V2_FLAGS, V3_TYPE = V2_FLAGS, V3_FLAGS };

static bool malformed(qerror *err) {
    return fail(err, "the pickle describes it wrongly; download the file again");
}

/* Whether it is meant as a tensor, be it well formed or not. */
static bool is_tensor(const pickle_value *value) {
    return pickle_is(value, PICKLE_CALL) && strstr(value->text, "._rebuild_");
}

/* Looks through a Parameter, and through a tensor that carries attributes, to the call that gives its elements. */
static pickle_value unwrap(pickle_value call) {
    enum { FUNCTION, CLASS, ARGUMENTS };
    for (int depth = 0; depth < MAX_WRAPPERS && !call.state; depth++) {
        const pickle_value *first = pickle_item(&call, FUNCTION), *arguments = pickle_item(&call, ARGUMENTS);
        if (!first) break;
        if (pickle_is_call(&call, TORCH_PARAMETER) || pickle_is_call(&call, TORCH_PARAMETER_WITH_STATE))
            call = *first;
        else if (pickle_is_call(&call, TORCH_FROM_TYPE) && pickle_is(first, PICKLE_GLOBAL) && arguments)
            call = (pickle_value){PICKLE_CALL, arguments->count, .text = first->text, .items = arguments->items};
    }
    return call;
}

static bool read_geometry(const pickle_value *sides, const pickle_value *strides, strided_view *view, qerror *err) {
    if (!pickle_is(sides, PICKLE_TUPLE) || !pickle_is(strides, PICKLE_TUPLE) || sides->count != strides->count)
        return malformed(err);
    if (sides->count > MAX_RANK) return fail(err, "it has more than %d dimensions", MAX_RANK);
    tensor_shape shape = {.rank = sides->count};
    for (uint32_t axis = 0; axis < shape.rank; axis++)
        if (!pickle_get_count(sides->items[axis], &shape.sides[axis]) ||
            !pickle_get_count(strides->items[axis], &view->strides[axis]))
            return malformed(err);
    /* The way through JSON holds it to the limits of a .qm file's index. */
    cJSON *list = shape_to_json(&shape);
    bool ok = shape_from_json(list, &view->shape, err);
    cJSON_Delete(list);
    return ok;
}

static bool place_in_storage(strided_view *view, const torch_storage *storage, uint64_t first_element, qerror *err) {
    uint64_t span, skipped;
    if (!view_span(view, &span) || ckd_mul(&skipped, span ? first_element : 0, view->element_bytes) ||
        skipped > storage->bytes || span > storage->bytes - skipped)
        return fail(err, "it reaches beyond its storage; download the file again");
    view->offset = storage->offset + skipped;
    return view->shape.elements * view->element_bytes <= MAX_OF(span, MAX_REPEATED_BYTES) ||
           fail(err, "it repeats its storage to more than %s; save it as a contiguous tensor",
                text_of_bytes(MAX_REPEATED_BYTES).text);
}

static bool read_tensor(const torch_archive *archive, const pickle_value *call, const torch_destination *to,
                        source_tensor *tensor, qerror *err) {
    bool has_own_type = pickle_is_call(call, TORCH_TENSOR_V3);
    torch_storage storage;
    uint64_t first_element;
    if (!(has_own_type || pickle_is_call(call, TORCH_TENSOR_V2) || pickle_is_call(call, TORCH_TENSOR_V1)) ||
        call->state || !pickle_get_count(pickle_item(call, FIRST_ELEMENT), &first_element))
        return malformed(err);
    if (!torch_archive_find(archive, pickle_item(call, STORAGE), &storage, err)) return false;

    const pickle_value *type = pickle_item(call, V3_TYPE),
                       *flags = pickle_item(call, has_own_type ? V3_FLAGS : V2_FLAGS);
    tensor->type = !has_own_type                    ? storage.type
                   : pickle_is(type, PICKLE_GLOBAL) ? torch_element_type(type->text)
                                                    : NULL;
    if (!tensor->type) return malformed(err);
    if (flags && flags->count)
        return fail(err, "it is marked as negated or conjugated; save it after resolve_neg() and resolve_conj()");

    strided_view view = {tensor->file, .element_bytes = tensor->type->bytes, .cache = to->cache};
    if (!read_geometry(pickle_item(call, SIDES), pickle_item(call, STRIDES), &view, err) ||
        !place_in_storage(&view, &storage, first_element, err))
        return false;
    tensor->shape = view.shape;
    tensor->offset = view.offset;
    tensor->bytes = view.shape.elements * view.element_bytes;
    if (!view_is_row_major(&view)) tensor->view = memcpy(arena_alloc(to->memory, 1, sizeof view), &view, sizeof view);
    return true;
}

/* Reads the entries of a state dict. */
typedef struct {
    const torch_archive *archive;
    const input_file *file;
    const torch_destination *to;
    int values_left; /* for the entry at hand */
    qerror *err;
} entry_reader;

static bool add_tensor(const entry_reader *reader, const char *name, const pickle_value *value) {
    source_list *tensors = reader->to->tensors;
    if (tensors->count == MAX_TENSORS) return fail(reader->err, "more than %d tensors", MAX_TENSORS);
    tensors->items = must_reserve(tensors->items, &tensors->capacity, tensors->count + 1, sizeof *tensors->items);
    source_tensor *tensor = &tensors->items[tensors->count++];
    *tensor = (source_tensor){.name = arena_format(reader->to->memory, "%s", name), .file = reader->file};
    pickle_value call = unwrap(*value);
    return read_tensor(reader->archive, &call, reader->to, tensor, reader->err);
}

/* The call that gives a subclass its attributes, or NULL. A Parameter may be round it. */
static const pickle_value *as_subclass(const pickle_value *value) {
    if (pickle_is_call(value, TORCH_PARAMETER) || pickle_is_call(value, TORCH_PARAMETER_WITH_STATE))
        value = pickle_item(value, 0);
    const pickle_value *maker = pickle_is_call(value, TORCH_FROM_TYPE) ? pickle_item(value, 0) : NULL;
    bool has_class = pickle_is(pickle_item(value, 1), PICKLE_GLOBAL);
    return maker && maker->kind == PICKLE_GLOBAL && strcmp(maker->text, TORCH_SUBCLASS) == 0 && has_class ? value
                                                                                                          : NULL;
}

static cJSON *describe(entry_reader *reader, const char *path, const pickle_value *value, int depth);

static cJSON *describe_items(entry_reader *reader, const char *path, const pickle_value *container, int depth) {
    bool is_dict = container->kind == PICKLE_DICT;
    cJSON *all = must(is_dict ? cJSON_CreateObject() : cJSON_CreateArray());
    for (size_t i = is_dict; i < container->count; i += 1 + is_dict) {
        const char *key = is_dict ? pickle_name(container->items[i - 1]) : NULL;
        char *inner_path = key ? must_format("%s.%s", path, key) : must_format("%s.%zu", path, i);
        cJSON *item = describe(reader, inner_path, container->items[i], depth + 1);
        free(inner_path);
        if (!item) {
            cJSON_Delete(all);
            return NULL;
        }
        is_dict ? cJSON_AddItemToObject(all, key ? key : "", item) : cJSON_AddItemToArray(all, item);
    }
    return all;
}

/* Takes `data`, and passes on its failure. */
static cJSON *typed(const char *type, cJSON *data) {
    if (!data) return NULL;
    cJSON *object = must(cJSON_CreateObject());
    cJSON_AddStringToObject(object, "_type", type);
    cJSON_AddItemToObject(object, "_data", data);
    return object;
}

static const char *last_name(const pickle_value *global) {
    return strrchr(global->text, '.') + 1;
}

static cJSON *describe_subclass(entry_reader *reader, const char *path, const pickle_value *call, int depth) {
    enum { CLASS = 1, ARGUMENTS, ATTRIBUTES, SHAPE_ARGUMENT = 2 };
    cJSON *shape = describe(reader, path, pickle_item(pickle_item(call, ARGUMENTS), SHAPE_ARGUMENT), depth + 1);
    cJSON *attributes = shape ? describe(reader, path, pickle_item(call, ATTRIBUTES), depth + 1) : NULL;
    if (!cJSON_IsObject(attributes) || !cJSON_AddItemToObject(attributes, "shape", shape)) cJSON_Delete(shape);
    return typed(last_name(call->items[CLASS]), attributes);
}

static cJSON *describe_call(entry_reader *reader, const char *path, const pickle_value *call, int depth) {
    if (as_subclass(call)) return describe_subclass(reader, path, as_subclass(call), depth);
    if (is_tensor(call)) return add_tensor(reader, path, call) ? must(cJSON_CreateNull()) : NULL;
    if (pickle_is_call(call, "torch.Size")) return describe(reader, path, pickle_item(call, 0), depth + 1);
    return typed(last_name(call), call->state ? describe(reader, path, call->state, depth + 1)
                                              : describe_items(reader, path, call, depth));
}

/* NULL on failure. */
static cJSON *describe(entry_reader *reader, const char *path, const pickle_value *value, int depth) {
    if (!value || depth > MAX_DESCRIPTION_DEPTH || reader->values_left-- == 0) {
        malformed(reader->err);
        return NULL;
    }
    switch (value->kind) {
    case PICKLE_BOOL: return must(cJSON_CreateBool(value->integer != 0));
    case PICKLE_INTEGER: return must(cJSON_CreateNumber((double)value->integer));
    case PICKLE_FLOAT: return must(cJSON_CreateNumber(value->real));
    case PICKLE_TEXT: return must(cJSON_CreateString(pickle_name(value) ? value->text : ""));
    case PICKLE_GLOBAL: return typed("torch.dtype", must(cJSON_CreateString(last_name(value))));
    case PICKLE_TUPLE:
    case PICKLE_LIST:
    case PICKLE_DICT: return describe_items(reader, path, value, depth);
    case PICKLE_CALL: return describe_call(reader, path, value, depth);
    default: return must(cJSON_CreateNull());
    }
}

static bool is_described(const char *name, const pickle_value *value) {
    return as_subclass(value) ||
           (name && !is_tensor(value) &&
            (text_ends_with(name, ".weight.quant_state") || text_ends_with(name, ".weight_format")));
}

static bool add_description(entry_reader *reader, const char *name, const pickle_value *value) {
    cJSON *description = describe(reader, name, value, 0);
    return description && cJSON_AddItemToObject(reader->to->descriptions, name, description);
}

/* Training scripts put the state dict under a key, beside the optimizer and their settings. */
static const pickle_value *find_state_dict(const pickle_value *dict, int depth) {
    static const char *const keys[] = {"model", "state_dict", "model_state_dict", "module"};
    for (size_t i = 0; depth < MAX_WRAPPERS && i < COUNT_OF(keys); i++) {
        const pickle_value *inner = pickle_member(dict, keys[i]);
        const pickle_value *found = inner ? find_state_dict(inner, depth + 1) : NULL;
        if (found) return found;
    }
    for (size_t i = 0; dict->kind == PICKLE_DICT && i < dict->count; i += 2)
        if (is_tensor(dict->items[i + 1])) return dict;
    return NULL;
}

static bool read_state_dict(const torch_archive *archive, const input_file *file, const torch_destination *to,
                            qerror *err) {
    const pickle_value *dict = find_state_dict(archive->object.root, 0);
    if (!dict)
        return fail(err, "found no dict of tensors in it, neither at the top nor under \"model\" or \"state_dict\"");
    entry_reader reader = {archive, file, to, MAX_DESCRIPTION_VALUES, err};
    for (size_t i = 0; i < dict->count; i += 2) {
        const char *name = pickle_name(dict->items[i]);
        const pickle_value *value = dict->items[i + 1];
        /* That may be the model, and what stands beside it a mere loss. */
        if (name && value->kind == PICKLE_DICT && is_tensor(pickle_item(value, 1)))
            return fail(err, "it has tensors both under \"%s\" and beside it; save the model's state dict alone", name);
        if (!is_tensor(value) && !is_described(name, value)) continue;
        if (!name) return fail(err, "a tensor's key is not a name: expected UTF-8 text of a sensible length");
        if (text_starts_with(name, COMPILED_PREFIX)) name += strlen(COMPILED_PREFIX);
        reader.values_left = MAX_DESCRIPTION_VALUES;
        if (!(is_described(name, value) ? add_description(&reader, name, value) : add_tensor(&reader, name, value)))
            return fail_in(err, "tensor %s", name);
    }
    return true;
}

static cJSON *numbers_as_json(const pickle_value *dict) {
    cJSON *object = must(cJSON_CreateObject());
    for (size_t i = 0; i < dict->count; i += 2) {
        const char *key = pickle_name(dict->items[i]);
        const pickle_value *value = dict->items[i + 1];
        if (key && value->kind == PICKLE_INTEGER) cJSON_AddNumberToObject(object, key, (double)value->integer);
        if (key && value->kind == PICKLE_FLOAT) cJSON_AddNumberToObject(object, key, value->real);
        if (key && value->kind == PICKLE_BOOL) cJSON_AddBoolToObject(object, key, value->integer != 0);
    }
    return object;
}

bool torch_tensors_read(const input_file *file, const torch_destination *to, qerror *err) {
    torch_archive archive;
    bool ok = torch_archive_open(&archive, file, err) && read_state_dict(&archive, file, to, err);
    const pickle_value *model_args = pickle_member(archive.object.root, "model_args");
    if (ok && pickle_is(model_args, PICKLE_DICT) && !*to->model_args) *to->model_args = numbers_as_json(model_args);
    torch_archive_close(&archive);
    return ok || fail_in(err, "%s", file->path);
}
