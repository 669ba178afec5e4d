/* A conversation, and its tokens under the model's own chat template. */
#pragma once

#include "runtime/template/template.h"
#include "runtime/tokenizer/tokenizer.h"

typedef struct {
    const char *origin;
    tokenizer *tokenizer;
    chat_template *template;
    cJSON *variables, *messages; /* the second is a member of the first */
} chat;

/* `section` is as in SPEC.md. `origin`, which leads every error, must outlive the chat. Close the chat either way. */
bool chat_open(chat *self, const cJSON *section, const char *origin, tokenizer *encoder, qerror *err);
void chat_close(chat *self);

/* `text` is valid UTF-8. A special token's spelling in it stays text. */
void chat_add(chat *self, const char *role, const char *text);
int chat_length(const chat *self);
void chat_truncate(chat *self, int length);

typedef enum { CHAT_AWAITS_ANSWER, CHAT_IS_OVER } chat_ending;

/* Appends the tokens of the whole conversation. */
bool chat_encode(chat *self, chat_ending ending, token_list *out, qerror *err);
