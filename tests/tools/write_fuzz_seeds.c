/* Writes a folder of sound inputs for each fuzzer, made from the tests' own data. */
#include "format/qfile.h"
#include "tests/data/tokenizer/fixtures.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <glob.h>

static const char *corpus;

static void add_seed(const char *target, const void *bytes, size_t size) {
    static int serial;
    char *path = must_format("%s/%s/seed-%d", corpus, target, serial++);
    write_file(path, bytes, size);
    free(path);
}

/* Deletes `value`. */
static void add_json(const char *target, cJSON *value) {
    buffer text = {0};
    json_append_and_delete(&text, value);
    add_seed(target, text.data, text.size);
    buffer_free(&text);
}

static void add_copy(const char *target, const char *path) {
    buffer bytes = read_file(path);
    add_seed(target, bytes.data, bytes.size);
    buffer_free(&bytes);
}

static void for_files(const char *target, const char *pattern, void (*add)(const char *target, const char *path)) {
    glob_t found;
    assert_that(glob(pattern, 0, NULL, &found) == 0, "no file is %s", pattern);
    for (size_t i = 0; i < found.gl_pathc; i++)
        add(target, found.gl_pathv[i]);
    globfree(&found);
}

static void add_sections(const char *target, const char *path) {
    qerror err;
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    cJSON *sections = cJSON_CreateObject();
    cJSON_AddStringToObject(sections, "data", "<");
    for (size_t i = 0; qfile_section_name(file, i); i++) {
        const char *name = qfile_section_name(file, i);
        if (strcmp(name, SECTION_MAP) != 0 && !strstr(name, "tokenizer"))
            cJSON_AddItemToObject(sections, name, qfile_read_json(file, name, &err));
    }
    add_json(target, sections);
    qfile_close(file);
}

static void add_models(void) {
    static const char *const rules[] = {"{\"_default\": \"uintx-4-32\"}", "{\"_default\": \"nf4\"}",
                                        "{\"_default\": \"int8wo\"}"};
    for_files("model", "tests/data/golden/*.qm", add_sections);
    for (size_t i = 0; tiny_families[i]; i++)
        add_sections("model", pack_tiny_family(tiny_families[i], rules[i % COUNT_OF(rules)]));
    qerror err;
    tiny_model *smallest = tiny_model_from_config("{}");
    tiny_model_add(smallest, "fc.weight", "F32", shape_of(2, 2, 0), 0, 1);
    assert_ok(
        pack_with_rules(tiny_model_save(smallest, scratch_path("smallest"), 1), rules[0], scratch_path("s.qm"), &err));
    add_copy("container", scratch_path("s.qm"));
    add_copy("container", "tests/data/golden/imported.qm");
}

static void add_tokenizer_variant(const cJSON *variant) {
    qerror err;
    buffer section = {0};
    const char *base = json_text(variant, "base");
    cJSON *files = cJSON_CreateObject(), *description = fixture_read(base);
    fixture_apply(description, json_member(variant, "changes"));
    cJSON_AddItemToObject(files, "tokenizer.json", description);
    cJSON_AddItemToObject(files, "tokenizer_config.json",
                          fixture_changes("'bos_token': {'content': '<s>'}, 'eos_token': '</s>', 'chat_template': "
                                          "[{'name': 'default', 'template': '{{ messages[-1].content }}</s>'}]"));
    cJSON_AddItemToObject(files, "generation_config.json",
                          fixture_changes("'eos_token_id': [2], 'top_k': 5, 'top_p': 0.5, 'stop_strings': ['a']"));
    add_json("tokenizer_json", files);
    assert_ok(fixture_import(base, json_member(variant, "changes"), &section, &err));
    add_seed("tokenizer_section", section.data, section.size);
    buffer_free(&section);
}

static void add_file_pair(const cJSON *folder) {
    if (!json_member(json_member(folder, "files"), "vocab.json")) return;
    buffer merges = read_file("tests/data/tokenizer/merges.txt");
    cJSON *files = cJSON_Duplicate(json_member(folder, "files"), true);
    cJSON_ReplaceItemInObject(files, "vocab.json", fixture_read("vocab"));
    cJSON_ReplaceItemInObject(files, "merges.txt", cJSON_CreateString(merges.data));
    cJSON_AddStringToObject(cJSON_AddObjectToObject(files, "config.json"), "model_type",
                            json_text(folder, "model_type"));
    add_json("vocab_merges", files);
    buffer_free(&merges);
}

static void add_text(void) {
    qerror err;
    cJSON *cases = fixture_read("cases"), *folders = fixture_read("folders"),
          *templates = json_read_object("tests/data/template/cases.json", &err);
    const cJSON *entry, *kind;
    cJSON_ArrayForEach(entry, json_member(cases, "variants")) {
        add_tokenizer_variant(entry);
    }
    cJSON_ArrayForEach(entry, folders) {
        add_file_pair(entry);
    }
    cJSON_ArrayForEach(kind, templates) {
        cJSON_ArrayForEach(entry, kind) {
            const char *source = json_text(entry, "template");
            if (source) add_seed("template", source, strlen(source));
        }
    }
    for_files("sentencepiece", "tests/data/tokenizer/[ft]*.model", add_copy);
    add_copy("tiktoken", "tests/data/tokenizer/ranks.model");
    cJSON_Delete(cases);
    cJSON_Delete(folders);
    cJSON_Delete(templates);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: write_fuzz_seeds FOLDER\n", stderr);
        return EXIT_USAGE;
    }
    corpus = argv[1];
    add_models();
    add_text();
    for_files("safetensors", "tests/data/torch/*.safetensors", add_copy);
    for_files("pickle", "tests/data/torch/*.pt", add_copy);
    for_files("config", "tests/data/families/*.json", add_copy);
    for_files("rules", "examples/*.json", add_copy);
    return EXIT_SUCCESS;
}
