/* The small model folders of folders.json, for the unit tests. record_folders.py says how they were made. */
#pragma once

#include "quantize/tokenizer_files.h"
#include "tests/data/tokenizer/fixtures.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

typedef struct {
    checkpoint source;
    text_settings settings;
    buffer section;
    tokenizer *tokenizer; /* NULL if the folder has none */
} opened_folder;

static inline const char *folder_path(const char *folder, const char *name) {
    return scratch_path("%s/%s", folder, name);
}

static inline void folder_copy(const char *folder, const char *name, const char *fixture) {
    char *path = must_format("tests/data/tokenizer/%s", fixture);
    buffer bytes = read_file(path);
    write_file(folder_path(folder, name), bytes.data, bytes.size);
    buffer_free(&bytes);
    free(path);
}

static inline void folder_write_json(const char *folder, const char *name, const cJSON *value) {
    char *text = must(cJSON_PrintUnformatted(value));
    write_text(folder_path(folder, name), text);
    free(text);
}

/* `members` are as for fixture_changes(). */
static inline void folder_set(const char *folder, const char *name, const char *members) {
    cJSON *value = fixture_changes(members);
    folder_write_json(folder, name, value);
    cJSON_Delete(value);
}

/* Writes a recorded folder at `folder` in the scratch folder, with one tensor for weights. Returns `folder`. */
static inline const char *folder_make(const char *folder, const char *recorded_name) {
    cJSON *all = fixture_read("folders");
    const cJSON *recorded = json_member(all, recorded_name), *file;
    const char *type = json_text(recorded, "model_type");
    assert_that(type, "no folder is called %s", recorded_name);
    bool is_meta = strcmp(type, "meta") == 0;
    tiny_model *tiny = tiny_model_from_config("{}");
    cJSON_AddStringToObject(tiny->config, "model_type", is_meta ? "llama" : type);
    tiny_model_add(tiny, is_meta ? "tok_embeddings.weight" : "weight", "F32", shape_of(2, 2, 0), 0, 1);
    tiny_model_save(tiny, scratch_path("%s", folder), 1);
    cJSON_ArrayForEach(file, json_member(recorded, "files")) {
        folder_copy(folder, file->string, file->valuestring);
    }
    cJSON_ArrayForEach(file, json_member(recorded, "settings")) {
        folder_write_json(folder, file->string, file);
    }
    cJSON_Delete(all);
    return folder;
}

/* Close it either way. */
static inline bool folder_open(opened_folder *self, const char *folder, qerror *err) {
    *self = (opened_folder){0};
    if (!checkpoint_open(&self->source, scratch_path("%s", folder), err) ||
        !text_settings_read(&self->settings, &self->source, err) ||
        !tokenizer_files_import(&self->settings, &self->section, err))
        return false;
    if (self->section.size) self->tokenizer = tokenizer_open(self->section.data, self->section.size, err);
    return !self->section.size || self->tokenizer;
}

static inline void folder_close(opened_folder *self) {
    tokenizer_close(self->tokenizer);
    buffer_free(&self->section);
    text_settings_free(&self->settings);
    checkpoint_close(&self->source);
}
