#include "runtime/chat.h"

#include "common/json.h"
#include "common/memory.h"
#include "common/text.h"

#include <string.h>

static bool fail_in_template(const chat *self, qerror *err) {
    return fail_in(err, "%s: chat template", self->origin);
}

bool chat_open(chat *self, const cJSON *section, const char *origin, tokenizer *encoder, qerror *err) {
    *self = (chat){.origin = origin, .tokenizer = encoder, .variables = must(cJSON_CreateObject())};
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

bool chat_encode(chat *self, chat_ending ending, token_list *out, qerror *err) {
    cJSON_ReplaceItemInObjectCaseSensitive(self->variables, "add_generation_prompt",
                                           must(cJSON_CreateBool(ending == CHAT_AWAITS_ANSWER)));
    buffer text = {0};
    bool ok = (template_render(self->template, self->variables, &text, err) || fail_in_template(self, err)) &&
              tokenizer_encode(self->tokenizer, text.data, text.size, ENCODE_CHAT, out, err);
    buffer_free(&text);
    return ok;
}
