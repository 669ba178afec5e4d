/* Builds the "chat" section of SPEC.md: from the checkpoint's own template, or else from a built-in format. */
#pragma once

#include "quantize/text_settings.h"
#include "runtime/tokenizer/tokenizer.h"

/* A zeroed one is empty. */
typedef struct {
    cJSON *section; /* NULL if the model has no chat format */
    cJSON *stops;   /* a list of the spellings that end an answer */
    buffer note;    /* one line that the user should see, or nothing */
} imported_chat;

/* Free the result either way. */
bool chat_import(imported_chat *result, const text_settings *settings, tokenizer *encoder, qerror *err);
void imported_chat_free(imported_chat *result);
