/* The small tokenizers of this folder, for the unit tests. record.py says how they were made. */
#pragma once

#include "common/json.h"
#include "common/memory.h"
#include "common/random.h"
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

/* Frees `ids`. */
static inline void assert_ids(token_list ids, const cJSON *expected, const char *variant, const char *text) {
    buffer shown = {0};
    for (size_t i = 0; i < ids.count; i++)
        buffer_printf(&shown, "%s%d", i ? "," : "", ids.ids[i]);
    char *found = must_format("[%s]", span_of_buffer(&shown).data), *wanted = cJSON_PrintUnformatted(expected);
    assert_that(strcmp(found, wanted) == 0, "%s: \"%s\" gave %s, not %s", variant, text, found, wanted);
    free(found);
    free(wanted);
    buffer_free(&shown);
    token_list_free(&ids);
}

static inline void assert_usable(tokenizer *subject) {
    static const char text[] = "<s>The packer's  aaaa 1234 cafe\u0301 日本語 🦙\xff\0</s>";
    qerror err;
    buffer escaped = {0};
    token_list ids = {0};
    tokenizer_escape(subject, text, sizeof text, &escaped);
    assert_ok(tokenizer_encode(subject, text, sizeof text, ENCODE_TEXT, &ids, &err));
    assert_ok(tokenizer_encode(subject, escaped.data, escaped.size, ENCODE_CHAT, &ids, &err));
    for (size_t i = 0; i < ids.count; i++)
        assert_in_range(ids.ids[i], 0, tokenizer_size(subject) - 1);
    token_list_free(&ids);
    buffer_free(&escaped);
}

static inline void flip_random_bits(random_state *random, buffer *bytes) {
    for (uint32_t flips = 1 + random_below(random, 3); flips > 0; flips--) {
        size_t bit = random_below(random, 8 * (uint32_t)bytes->size);
        ((uint8_t *)bytes->data)[bit / 8] ^= (uint8_t)(1U << bit % 8);
    }
}
