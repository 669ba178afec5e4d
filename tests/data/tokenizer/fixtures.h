/* The small tokenizers of this folder, for the unit tests. record.py says how they were made. */
#pragma once

#include "common/json.h"
#include "common/memory.h"
#include "quantize/tokenizer_import.h"
#include "runtime/tokenizer/tokenizer.h"
#include "tests/support/check.h"

enum { UNKNOWN_ID, BOS_ID, EOS_ID, FIXTURE_TOKENS = 400 };

static inline cJSON *fixture_read(const char *name) {
    qerror err;
    char *path = must_format("tests/data/tokenizer/%s.json", name);
    cJSON *value = json_read_object(path, &err);
    free(path);
    assert_ok(value);
    return value;
}

/* Replaces members of `object`; and of its model, if that is given as an object. */
static inline void fixture_apply(cJSON *object, const cJSON *changes) {
    const cJSON *change;
    cJSON_ArrayForEach(change, changes) {
        if (strcmp(change->string, "model") == 0 && cJSON_IsObject(change)) {
            fixture_apply(cJSON_GetObjectItemCaseSensitive(object, "model"), change);
            continue;
        }
        cJSON_DeleteItemFromObjectCaseSensitive(object, change->string);
        cJSON_AddItemToObject(object, change->string, cJSON_Duplicate(change, true));
    }
}

static inline bool fixture_import(const char *base, const cJSON *changes, buffer *section, qerror *err) {
    cJSON *description = fixture_read(base);
    fixture_apply(description, changes);
    tokenizer_draft draft;
    draft_start(&draft);
    bool ok = import_tokenizer_json(&draft, description, err) && draft_finish(&draft, section, err);
    draft_free(&draft);
    cJSON_Delete(description);
    return ok;
}

/* `members` is the inside of a JSON object, with ' in place of ". */
static inline cJSON *fixture_changes(const char *members) {
    qerror err;
    char *text = must_format("{%s}", members);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    cJSON *changes = json_parse(text, strlen(text), &err);
    free(text);
    assert_ok(changes);
    return changes;
}

static inline tokenizer *fixture_open_with(const char *base, const cJSON *changes) {
    qerror err;
    buffer section = {0};
    assert_ok(fixture_import(base, changes, &section, &err));
    tokenizer *opened = tokenizer_open(section.data, section.size, &err);
    buffer_free(&section);
    assert_ok(opened);
    return opened;
}

static inline tokenizer *fixture_open(const char *base, const char *members) {
    cJSON *changes = fixture_changes(members);
    tokenizer *opened = fixture_open_with(base, changes);
    cJSON_Delete(changes);
    return opened;
}
