/* What a checkpoint's small JSON files say about its text, wherever each generation of transformers has put it. */
#pragma once

#include "common/json.h"
#include "quantize/checkpoint.h"

typedef struct {
    checkpoint *source;
    cJSON *tokenizer_config, *special_tokens_map, *added_tokens, *generation_config; /* NULL if there is no file */
    cJSON *roles; /* spellings under "bos_token" and the like; null where a file says that there is none */
} text_settings;

/* Free the settings either way. */
bool text_settings_read(text_settings *self, checkpoint *source, qerror *err);
void text_settings_free(text_settings *self);

/* A token is saved as a string, or as an object with the string as its "content". NULL for anything else. */
const char *saved_token_spelling(const cJSON *token);

/* Gives the role this spelling, unless a file has settled it. */
void text_settings_suggest(text_settings *self, const char *role, const char *spelling);

/* The objects that hold token ids, in order of authority; any may be NULL. */
enum { ID_SOURCES = 3 };
const cJSON *text_settings_id_source(const text_settings *self, size_t index);

bool text_settings_is_family(const text_settings *self, const char *model_type_prefix);

/* Llama as Meta or gpt-fast saves it, with none of these files. */
bool text_settings_is_meta_layout(const text_settings *self);
