#include "quantize/checkpoint.h"

#include "quantize/import/coded_matrix.h"
#include "quantize/import/import.h"
#include "quantize/meta_config.h"
#include "quantize/meta_shards.h"
#include "quantize/model_folder.h"
#include "quantize/torch_archive.h"
#include "quantize/torch_tensors.h"

#include <fnmatch.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#define INDEX_SUFFIX ".index.json"

enum { MAX_REVISION_BYTES = 256, MAX_META_SHARDS = 100 };

const char *checkpoint_file(checkpoint *source, const char *name) {
    const char *separator = text_ends_with(source->folder, "/") ? "" : "/";
    const char *path = arena_format(&source->strings, "%s%s%s", source->folder, separator, name);
    return path_exists(path) ? path : NULL;
}

bool checkpoint_read_json(checkpoint *source, const char *name, cJSON **object, qerror *err) {
    const char *path = checkpoint_file(source, name);
    *object = path ? json_read_object(path, err) : NULL;
    /* Python would take the last of two equal keys, and cJSON the first. */
    const char *duplicate = *object ? json_duplicate_key(*object) : NULL;
    if (duplicate) return fail(err, "%s: \"%s\" is given twice; keep one", path, duplicate);
    return !path || *object;
}

/* Where the huggingface_hub library keeps its downloads. */
static const char *hub_cache(arena *strings) {
    static const struct {
        const char *variable, *below;
    } places[] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
        {"HOME", "/.cache/huggingface/hub"},
    };
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *value = getenv(places[i].variable);
        if (value && *value) return arena_format(strings, "%s%s", value, places[i].below);
    }
    return "~/.cache/huggingface/hub";
}

static bool find_in_hub_cache(checkpoint *source, const char *name, qerror *err) {
    const char *slash = strchr(name, '/');
    if (name[0] == '.' || name[0] == '/' || (slash && (!slash[1] || strchr(slash + 1, '/'))))
        return fail(err, "%s: no such file or folder", name);
    const char *cache = hub_cache(&source->strings);
    const char *repository =
        slash ? arena_format(&source->strings, "%s/models--%.*s--%s", cache, (int)(slash - name), name, slash + 1)
              : arena_format(&source->strings, "%s/models--%s", cache, name);
    buffer revision = {0};
    if (file_read_all(arena_format(&source->strings, "%s/refs/main", repository), MAX_REVISION_BYTES, &revision, err))
        source->folder = arena_format(&source->strings, "%s/snapshots/%.*s", repository,
                                      (int)strcspn(revision.data, "\r\n"), revision.data);
    buffer_free(&revision);
    return (source->folder && path_is_folder(source->folder)) ||
           fail(err, "%s: no such file or folder, and no such model in %s; qpack downloads nothing, so fetch it first",
                name, cache);
}

static bool open_shard(checkpoint *source, const char *path, qerror *err) {
    input_file *shard = &source->shards[source->shard_count++];
    char start[TORCH_MAGIC_BYTES] = "";
    if (!input_open(shard, path, err) || !input_read(shard, 0, start, MIN_OF(shard->size, sizeof start), err))
        return false;
    if (!torch_has_magic(start))
        return safetensors_read(shard, &source->strings, &source->tensors, source->descriptions, err);
    const torch_destination to = {&source->strings, source->views, &source->tensors, &source->model_args,
                                  source->descriptions};
    return torch_tensors_read(shard, &to, err);
}

static bool open_named_shard(checkpoint *source, const char *name, qerror *err) {
    const char *path = checkpoint_file(source, name);
    return path ? open_shard(source, path, err)
                : fail(err, "%s: the shard %s is missing; download it", source->folder, name);
}

static bool index_tensors(checkpoint *source, qerror *err) {
    name_index_free(&source->by_name);
    const char *duplicate =
        name_index_build(&source->by_name, source->tensors.items, source->tensors.count, sizeof(source_tensor));
    if (duplicate) return fail(err, "%s: the tensor %s is stored twice", source->folder, duplicate);
    return source->tensors.count || fail(err, "%s: the checkpoint has no tensors", source->folder);
}

static bool open_listed_shards(checkpoint *source, const name_index *names, qerror *err) {
    source->shards = must_alloc(names->count, sizeof *source->shards);
    for (size_t i = 0; i < names->count; i++) {
        const char *name = *names->sorted[i];
        if (i && strcmp(name, *names->sorted[i - 1]) == 0) continue;
        if (!model_folder_holds_name(name))
            return fail(err, "%s: the index names a shard outside the folder, %s", source->folder, name);
        if (!open_named_shard(source, name, err)) return false;
    }
    return index_tensors(source, err);
}

static bool open_weight_map(checkpoint *source, const char *path, const cJSON *map, qerror *err) {
    if (!cJSON_IsObject(map)) return fail(err, "%s: \"weight_map\" is missing", path);
    const char **files = arena_alloc(&source->strings, (size_t)cJSON_GetArraySize(map), sizeof *files);
    size_t count = 0;
    const cJSON *entry;
    cJSON_ArrayForEach(entry, map) {
        if (!cJSON_IsString(entry)) return fail(err, "%s: the shard of %s must be a file name", path, entry->string);
        files[count++] = entry->valuestring;
    }
    name_index names;
    name_index_build(&names, files, count, sizeof *files);
    bool ok = open_listed_shards(source, &names, err);
    name_index_free(&names);
    if (!ok) return false;
    cJSON_ArrayForEach(entry, map) {
        if (!checkpoint_find(source, entry->string))
            return fail(err, "%s: the tensor %s is missing from %s", path, entry->string, entry->valuestring);
    }
    return true;
}

static const char *meta_shard_name(checkpoint *source, size_t number) {
    return arena_format(&source->strings, "consolidated.%02zu.pth", number);
}

static bool is_meta_shard(const char *path) {
    const char *slash = strrchr(path, '/');
    return fnmatch("consolidated.[0-9][0-9].pth", slash ? slash + 1 : path, 0) == 0;
}

/* One of them is of no use alone, so naming any opens all. */
static bool open_meta_shards(checkpoint *source, qerror *err) {
    size_t count = MAX_META_SHARDS;
    while (count > 1 && !checkpoint_file(source, meta_shard_name(source, count - 1)))
        count--;
    source->shards = must_alloc(count, sizeof *source->shards);
    for (size_t i = 0; i < count; i++)
        if (!open_named_shard(source, meta_shard_name(source, i), err)) return false;
    return (count == 1 || meta_shards_join(&source->tensors, count, &source->strings, err)) &&
           index_tensors(source, err);
}

static bool open_weights(checkpoint *source, const char *path, qerror *err) {
    if (is_meta_shard(path)) return open_meta_shards(source, err);
    if (!text_ends_with(path, INDEX_SUFFIX)) {
        source->shards = must_alloc(1, sizeof *source->shards);
        return open_shard(source, path, err) && index_tensors(source, err);
    }
    cJSON *index = json_read_object(path, err);
    bool ok = index && open_weight_map(source, path, json_member(index, "weight_map"), err);
    cJSON_Delete(index);
    return ok;
}

static bool open_folder_weights(checkpoint *source, qerror *err) {
    static const struct {
        const char *name;
        bool needs_config;
    } preferred[] = {
        {"model.safetensors", true},         {"model.safetensors" INDEX_SUFFIX, true},
        {"pytorch_model.bin", true},         {"pytorch_model.bin" INDEX_SUFFIX, true},
        {"consolidated.safetensors", false}, {"consolidated.safetensors" INDEX_SUFFIX, false},
        {"consolidated.00.pth", false},      {"model.pth", false},
    };
    for (size_t i = 0; i < COUNT_OF(preferred); i++) {
        const char *path = checkpoint_file(source, preferred[i].name);
        if (!path) continue;
        if (preferred[i].needs_config && !source->config)
            return fail(err, "%s: config.json is missing; expected the folder of a Hugging Face model", source->folder);
        return open_weights(source, path, err);
    }
    return fail(err,
                "%s: found no model.safetensors, pytorch_model.bin or index of either, no consolidated.00.pth and no "
                "model.pth; download the weights, or name their file",
                source->folder);
}

bool checkpoint_open(checkpoint *source, const char *location, qerror *err) {
    *source = (checkpoint){
        .views = view_cache_create(), .descriptions = must(cJSON_CreateObject()), .codes = coded_cache_create()};
    bool is_file = path_exists(location) && !path_is_folder(location);
    if (path_exists(location)) {
        char *copy = arena_format(&source->strings, "%s", location);
        source->folder = is_file ? dirname(copy) : copy;
    } else if (!find_in_hub_cache(source, location, err))
        return false;
    if (!model_folder_check_small_files(source->folder, err) ||
        !checkpoint_read_json(source, "config.json", &source->config, err))
        return false;
    return (is_file ? open_weights(source, location, err) : open_folder_weights(source, err)) &&
           import_quantized_weights(source, err) && (!source->quantized_by || index_tensors(source, err)) &&
           meta_config_provide(source, err);
}

void checkpoint_close(checkpoint *source) {
    for (size_t i = 0; i < source->shard_count; i++)
        input_close(&source->shards[i]);
    free(source->shards);
    free(source->tensors.items);
    free(source->stored);
    coded_cache_free(source->codes);
    cJSON_Delete(source->descriptions);
    name_index_free(&source->by_name);
    view_cache_free(source->views);
    cJSON_Delete(source->config);
    cJSON_Delete(source->model_args);
    arena_free(&source->strings);
}

bool checkpoint_check_unchanged(const checkpoint *source, qerror *err) {
    for (size_t i = 0; i < source->shard_count; i++)
        if (!input_check_unchanged(&source->shards[i], err)) return false;
    return true;
}

const source_tensor *checkpoint_find(const checkpoint *source, const char *name) {
    return name_index_find(&source->by_name, name);
}

const char *checkpoint_architecture(const checkpoint *source) {
    const char *type = json_text(source->config, "model_type");
    return type ? type : "unknown";
}

uint64_t checkpoint_bytes(const checkpoint *source) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < source->shard_count; i++)
        bytes += source->shards[i].size;
    return bytes;
}
