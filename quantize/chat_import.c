#include "quantize/chat_import.h"

#include "common/text_file.h"
#include "common/wrong_file.h"
#include "quantize/chat_formats.h"
#include "runtime/chat.h"

#include <string.h>

#define NO_DEFAULT_TEMPLATE "{{ raise_exception('of the named chat templates, none is called \"default\"') }}"

enum { MAX_MARKER_BYTES = 64 };

/* One template, or several with names. */
static const char *default_template(const cJSON *config) {
    const cJSON *templates = json_member(config, "chat_template"), *entry;
    if (!templates || !templates->child) return cJSON_GetStringValue(templates);
    if (json_text(templates, "default")) return json_text(templates, "default");
    cJSON_ArrayForEach(entry, templates) {
        const char *name = json_text(entry, "name");
        if (name && strcmp(name, "default") == 0 && json_text(entry, "template")) return json_text(entry, "template");
    }
    return NO_DEFAULT_TEMPLATE;
}

static bool read_template(const text_settings *settings, buffer *text, qerror *err) {
    const char *path = checkpoint_file(settings->source, "chat_template.jinja");
    if (path)
        return file_read_expected(path, "a chat template", TEMPLATE_MAX_SOURCE_BYTES, text, err) &&
               text_check(text->data, text->size, path, err);
    cJSON *separate;
    bool ok = checkpoint_read_json(settings->source, "chat_template.json", &separate, err);
    const char *found = default_template(settings->tokenizer_config);
    if (!found) found = default_template(separate);
    if (found) buffer_append_text(text, found);
    cJSON_Delete(separate);
    return ok;
}

/* Returns the section's variables. */
static cJSON *start_section(imported_chat *result, const text_settings *settings, const char *template_text) {
    result->section = must(cJSON_CreateObject());
    cJSON_AddStringToObject(result->section, "template", template_text);
    cJSON *variables = cJSON_AddObjectToObject(result->section, "variables");
    const cJSON *role;
    cJSON_ArrayForEach(role, settings->roles) {
        if (cJSON_IsString(role)) cJSON_AddStringToObject(variables, role->string, role->valuestring);
    }
    return variables;
}

static void use_format(imported_chat *result, const text_settings *settings, format_choice choice) {
    const chat_format *format = choice.format;
    cJSON *variables = start_section(result, settings, format->template);
    const char *value = format->setting ? json_text(settings->generation_config, format->setting) : NULL;
    if (value) cJSON_AddStringToObject(variables, format->setting, value);
    if (choice.is_for_base_model) cJSON_AddTrueToObject(result->section, "on_request");
    buffer_printf(&result->note, "there is no chat template, so the built-in format of %s is stored", format->name);
    if (choice.evidence)
        buffer_printf(&result->note, "; this is taken for a %s model, as %s, and qrun %s",
                      choice.is_for_base_model ? "base" : "chat", choice.evidence,
                      choice.is_for_base_model ? "will use the format only with --chat" : "--raw turns the format off");
}

/* Many checkpoints do not list the marker that closes a turn, such as <end_of_turn>, among their EOS tokens. The
 * template shows it: it follows an answer. A template that fails here will say why in qrun. */
static void find_closing_marker(imported_chat *result, chat *conversation) {
    static const char answer[] = "A probe's answer.";
    buffer text = {0};
    qerror ignored;
    chat_add(conversation, "user", "A question.");
    chat_add(conversation, "assistant", answer);
    char *marker = chat_render(conversation, CHAT_IS_OVER, &text, &ignored) ? strstr(text.data, answer) : NULL;
    if (marker) {
        marker += strlen(answer);
        marker += strspn(marker, " \n");
        size_t last = strcspn(marker, "> \n");
        if (marker[0] == '<' && marker[last] == '>' && last < MAX_MARKER_BYTES) {
            marker[last + 1] = '\0';
            cJSON_AddItemToArray(result->stops, cJSON_CreateString(marker));
        }
    }
    buffer_free(&text);
}

static void use_own_template(imported_chat *result, const text_settings *settings, const char *text,
                             tokenizer *encoder) {
    start_section(result, settings, text);
    chat conversation;
    qerror problem;
    if (chat_open(&conversation, result->section, "qrun will need --raw", encoder, &problem))
        find_closing_marker(result, &conversation);
    else
        buffer_append_text(&result->note, problem.message);
    chat_close(&conversation);
}

bool chat_import(imported_chat *result, const text_settings *settings, tokenizer *encoder, qerror *err) {
    *result = (imported_chat){.stops = must(cJSON_CreateArray())};
    format_choice choice = chat_format_choose(settings, encoder);
    for (size_t i = 0; choice.format && i < MAX_FORMAT_STOPS && choice.format->stops[i]; i++)
        cJSON_AddItemToArray(result->stops, cJSON_CreateString(choice.format->stops[i]));
    buffer text = {0};
    bool ok = read_template(settings, &text, err);
    size_t start = text_bom_bytes(text.data, text.size);
    if (ok && text.size > start)
        use_own_template(result, settings, text.data + start, encoder);
    else if (ok && choice.format)
        use_format(result, settings, choice);
    buffer_free(&text);
    return ok;
}

void imported_chat_free(imported_chat *result) {
    cJSON_Delete(result->section);
    cJSON_Delete(result->stops);
    buffer_free(&result->note);
}
