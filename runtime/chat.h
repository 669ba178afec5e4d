/* A conversation, and its tokens under the model's chat template. */
#pragma once

#include "runtime/template/template.h"
#include "runtime/tokenizer/tokenizer.h"

typedef struct {
    const char *origin;
    tokenizer *tokenizer;
    char *source;
    chat_template *template;
    bool
        on_request; /* the model is taken for a base model, whose prompts are plain text unless a user says otherwise */
    cJSON *variables, *messages; /* the second is a member of the first */
} chat;

/* `section` is as in SPEC.md. `origin`, which leads every error, must outlive the chat. Close the chat either way. */
bool chat_open(chat *self, const cJSON *section, const char *origin, tokenizer *encoder, qerror *err);
void chat_close(chat *self);

/* False for the two variables that the conversation itself sets. */
bool chat_can_set(const char *name);

/* Takes over `value`. Returns false if the template does not mention the name, so that it can have no effect. */
bool chat_set(chat *self, const char *name, cJSON *value);

/* `text` is valid UTF-8. A special token's spelling in it stays text. */
void chat_add(chat *self, const char *role, const char *text);
int chat_length(const chat *self);
void chat_truncate(chat *self, int length);

typedef enum { CHAT_AWAITS_ANSWER, CHAT_IS_OVER } chat_ending;

/* Appends the text of the whole conversation, which only ENCODE_CHAT can read. */
bool chat_render(chat *self, chat_ending ending, buffer *out, qerror *err);

/* Appends the tokens of the whole conversation. */
bool chat_encode(chat *self, chat_ending ending, token_list *out, qerror *err);
