/* A conversation, and its tokens under the model's own chat template. */
#pragma once

#include "format/qfile.h"
#include "runtime/template/template.h"
#include "runtime/tokenizer/tokenizer.h"

typedef struct {
    const qfile *file;
    tokenizer *tokenizer;
    chat_template *template;
    cJSON *variables, *messages; /* the second is a member of the first */
} chat;

/* The file must have a chat section. Close the chat either way. */
bool chat_open(chat *self, const qfile *file, tokenizer *encoder, qerror *err);
void chat_close(chat *self);

/* `text` is valid UTF-8. A special token's spelling in it stays text. */
void chat_add(chat *self, const char *role, const char *text);
int chat_length(const chat *self);
void chat_truncate(chat *self, int length);

/* Appends the tokens of the whole conversation, up to where the assistant answers. */
bool chat_encode(chat *self, token_list *out, qerror *err);
