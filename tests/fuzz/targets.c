#include "tests/fuzz/targets.h"

#include "common/memory.h"
#include "tests/support/scratch.h"

#include <sys/stat.h>

const fuzz_target fuzz_targets[] = {
    {"container", fuzz_container},
    {"model", fuzz_model},
    {"safetensors", fuzz_weights_file},
    {"pickle", fuzz_weights_file},
    {"config", fuzz_checkpoint},
    {"import", fuzz_checkpoint},
    {"activations", fuzz_checkpoint},
    {"rules", fuzz_rules},
    {"tokenizer_json", fuzz_tokenizer_folder},
    {"vocab_merges", fuzz_tokenizer_folder},
    {"sentencepiece", fuzz_tokenizer_model},
    {"tiktoken", fuzz_tokenizer_model},
    {"tokenizer_section", fuzz_tokenizer_section},
    {"template", fuzz_template},
    {"calibration_text", fuzz_calibration_text},
    {NULL, NULL},
};

static const char *folder;
static arena paths;

cJSON *parse_object(span input) {
    qerror err;
    cJSON *value = json_parse(input.data, input.size, &err);
    if (cJSON_IsObject(value)) return value;
    cJSON_Delete(value);
    return NULL;
}

void append_value(buffer *out, const cJSON *value) {
    if (cJSON_IsString(value))
        buffer_append_text(out, value->valuestring);
    else
        json_append_and_delete(out, cJSON_Duplicate(value, true));
}

const char *fresh_folder(void) {
    if (!folder) folder = scratch_path("model");
    arena_free(&paths);
    remove_tree(folder);
    mkdir(folder, 0777);
    return folder;
}

const char *put_file(const char *name, const void *bytes, size_t size) {
    const char *path = arena_format(&paths, "%s/%s", folder, name);
    FILE *file = bytes ? fopen(path, "wb") : NULL;
    if (file && (fwrite(bytes, 1, size, file) != size || fclose(file) != 0)) abort();
    return path;
}

void put_files(const cJSON *files) {
    for (const cJSON *file = cJSON_IsObject(files) ? files->child : NULL; file; file = file->next) {
        buffer text = {0};
        append_value(&text, file);
        if (!strchr(file->string, '/')) put_file(file->string, text.data, text.size);
        buffer_free(&text);
    }
}
