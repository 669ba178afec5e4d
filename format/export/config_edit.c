#include "format/export/config_edit.h"

#include "common/memory.h"
#include "common/text.h"

#include <string.h>

#define BLANKS " \t\r\n"
#define TIE_KEY "tie_word_embeddings"

static const char *skip_blanks(const char *text) {
    return text + strspn(text, BLANKS);
}

/* A token is a whole string, or any other single character. */
static const char *skip_token(const char *text) {
    if (*text++ != '"') return text;
    while (*text && *text != '"')
        text += text[0] == '\\' && text[1] ? 2 : 1;
    return text + (*text == '"');
}

/* Up to the comma or bracket that follows the value. */
static const char *skip_value(const char *text) {
    for (int depth = 0; *text && (depth || !strchr(",]}", *text)); text = skip_token(text))
        depth += (*text == '{' || *text == '[') - (*text == '}' || *text == ']');
    return text;
}

/* The value of the member that starts at `text`, if its key is one of the two; else NULL. */
static const char *value_of(const char *text, const char *key, const char *older_key) {
    if (!text_starts_with(text, key) && !text_starts_with(text, older_key)) return NULL;
    const char *colon = skip_blanks(skip_token(text));
    return *colon == ':' ? skip_blanks(colon + 1) : NULL;
}

static void trim_end(buffer *text, const char *characters) {
    while (text->size && strchr(characters, text->data[text->size - 1]))
        buffer_truncate(text, text->size - 1);
}

/* Takes the comma after the member along, or else the one before it. */
static const char *drop_member(const char *value, buffer *edited) {
    const char *end = skip_value(value);
    if (*end == ',') return skip_blanks(end + 1);
    trim_end(edited, "," BLANKS);
    buffer_append_text(edited, "\n");
    return end;
}

/* Deletes `value`. */
static void add_member(buffer *config, const char *key, cJSON *value) {
    trim_end(config, BLANKS);
    buffer_truncate(config, config->size - strlen("}"));
    trim_end(config, BLANKS);
    buffer_printf(config, "%s\n  \"%s\": ", text_ends_with(config->data, "{") ? "" : ",", key);
    json_append_and_delete(config, value);
    buffer_append_text(config, "\n}\n");
}

static const char *copy_token(const char *text, buffer *edited) {
    const char *next = skip_token(text);
    buffer_append(edited, text, (size_t)(next - text));
    return next;
}

void config_edit(buffer *config, const cJSON *quantization, bool to_float32) {
    if (!config->size) return;
    buffer edited = {0};
    for (const char *rest = config->data; *rest;) {
        const char *dropped = value_of(rest, "\"quantization_config\"", "\"compression_config\"");
        const char *type = to_float32 ? value_of(rest, "\"dtype\"", "\"torch_dtype\"") : NULL;
        if (dropped) {
            rest = drop_member(dropped, &edited);
        } else if (type && (text_starts_with(type, "\"float16\"") || text_starts_with(type, "\"bfloat16\""))) {
            buffer_printf(&edited, "%.*s\"float32\"", (int)(type - rest), rest);
            rest = skip_token(type);
        } else {
            rest = copy_token(rest, &edited);
        }
    }
    if (quantization) add_member(&edited, "quantization_config", must(cJSON_Duplicate(quantization, true)));
    buffer_free(config);
    *config = edited;
}

void config_untie(buffer *config) {
    buffer edited = {0};
    int depth = 0;
    bool is_said = false; /* by the outermost object */
    for (const char *rest = config->data; *rest;) {
        const char *value = value_of(rest, "\"" TIE_KEY "\"", "\"" TIE_KEY "\"");
        depth += (*rest == '{') - (*rest == '}');
        is_said |= value && depth == 1;
        if (value) buffer_printf(&edited, "%.*sfalse", (int)(value - rest), rest);
        rest = value ? skip_value(value) : copy_token(rest, &edited);
    }
    if (!is_said) add_member(&edited, TIE_KEY, must(cJSON_CreateFalse()));
    buffer_free(config);
    *config = edited;
}
