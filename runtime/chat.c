#include "runtime/chat.h"

#include "common/memory.h"

#include <string.h>

static bool fail_in_template(const chat *self, qerror *err) {
    qerror cause = *err;
    return fail(err, "%s: chat template: %s (--raw runs without it)", qfile_path(self->file), cause.message);
}

bool chat_open(chat *self, const qfile *file, tokenizer *encoder, qerror *err) {
    *self = (chat){.file = file, .tokenizer = encoder, .variables = must(cJSON_CreateObject())};
    cJSON *section = qfile_read_json(file, SECTION_CHAT, err);
    if (!section) return false;
    self->messages = cJSON_AddArrayToObject(self->variables, "messages");
    cJSON_AddTrueToObject(self->variables, "add_generation_prompt");
    const cJSON *tokens = json_member(section, "variables"), *token;
    cJSON_ArrayForEach(token, tokens) {
        if (token->string && cJSON_IsString(token) && text_ends_with(token->string, "_token") &&
            !json_member(self->variables, token->string))
            cJSON_AddStringToObject(self->variables, token->string, token->valuestring);
    }
    const char *source = "";
    if (json_need_text(section, "template", &source, err)) self->template = template_parse(source, strlen(source), err);
    cJSON_Delete(section);
    return self->template || fail_in_template(self, err);
}

void chat_close(chat *self) {
    template_free(self->template);
    cJSON_Delete(self->variables);
    *self = (chat){0};
}

void chat_add(chat *self, const char *role, const char *text) {
    buffer escaped = {0};
    tokenizer_escape(self->tokenizer, text, strlen(text), &escaped);
    cJSON *message = must(cJSON_CreateObject());
    cJSON_AddStringToObject(message, "role", role);
    cJSON_AddStringToObject(message, "content", escaped.data);
    cJSON_AddItemToArray(self->messages, message);
    buffer_free(&escaped);
}

int chat_length(const chat *self) {
    return cJSON_GetArraySize(self->messages);
}

void chat_truncate(chat *self, int length) {
    for (int left = chat_length(self); left > length; left--)
        cJSON_DeleteItemFromArray(self->messages, length);
}

bool chat_encode(chat *self, token_list *out, qerror *err) {
    buffer text = {0};
    bool ok = (template_render(self->template, self->variables, &text, err) || fail_in_template(self, err)) &&
              tokenizer_encode(self->tokenizer, text.data, text.size, ENCODE_CHAT, out, err);
    buffer_free(&text);
    return ok;
}
