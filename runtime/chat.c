#include "runtime/chat.h"

#include "common/json.h"
#include "common/memory.h"

#include <assert.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool fail_in_template(const chat *self, qerror *err) {
    return fail_in(err, "%s: chat template", self->origin);
}

static void replace_variable(chat *self, const char *name, cJSON *value) {
    cJSON_DeleteItemFromObjectCaseSensitive(self->variables, name);
    cJSON_AddItemToObject(self->variables, name, value);
}

static bool read_section(chat *self, const cJSON *section, qerror *err) {
    const char *source = "";
    if (!json_need_text(section, "template", &source, err) ||
        !json_get_bool(section, "on_request", &self->on_request, err))
        return false;
    const cJSON *variables = json_member(section, "variables");
    if (variables && (!cJSON_IsObject(variables) || json_duplicate_key(variables)))
        return fail(err, "\"variables\" must be an object with distinct keys");
    self->variables = must(variables ? cJSON_Duplicate(variables, true) : cJSON_CreateObject());
    self->messages = must(cJSON_CreateArray());
    replace_variable(self, "messages", self->messages);
    self->source = must_format("%s", source);
    self->template = template_parse(source, strlen(source), err);
    return self->template;
}

bool chat_open(chat *self, const cJSON *section, const char *origin, tokenizer *encoder, qerror *err) {
    *self = (chat){.origin = origin, .tokenizer = encoder};
    return read_section(self, section, err) || fail_in_template(self, err);
}

void chat_close(chat *self) {
    free(self->source);
    template_free(self->template);
    cJSON_Delete(self->variables);
    *self = (chat){0};
}

bool chat_can_set(const char *name) {
    return strcmp(name, "messages") != 0 && strcmp(name, "add_generation_prompt") != 0;
}

static bool is_in_a_name(char character) {
    return isalnum((unsigned char)character) || character == '_';
}

static bool mentions(const char *source, const char *name) {
    size_t size = strlen(name);
    for (const char *at = source; *at; at++)
        if ((at == source || !is_in_a_name(at[-1])) && strncmp(at, name, size) == 0 && !is_in_a_name(at[size]))
            return true;
    return false;
}

bool chat_set(chat *self, const char *name, cJSON *value) {
    assert(chat_can_set(name));
    replace_variable(self, name, value);
    return mentions(self->source, name);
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

bool chat_render(chat *self, chat_ending ending, buffer *out, qerror *err) {
    replace_variable(self, "add_generation_prompt", must(cJSON_CreateBool(ending == CHAT_AWAITS_ANSWER)));
    return template_render(self->template, self->variables, out, err) || fail_in_template(self, err);
}

bool chat_encode(chat *self, chat_ending ending, token_list *out, qerror *err) {
    buffer text = {0};
    bool ok = chat_render(self, ending, &text, err) &&
              tokenizer_encode(self->tokenizer, text.data, text.size, ENCODE_CHAT, out, err);
    buffer_free(&text);
    return ok;
}
