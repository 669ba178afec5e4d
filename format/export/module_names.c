#include "format/export/module_names.h"

#include "common/memory.h"
#include "common/text.h"

#include <string.h>

#define SPECIAL_BUT_DOT "\\^$*+?()[]{}|"

static const char *const wrappers[] = {"model.", "language_model.", "transformer."};

const char *bare_name(const char *name) {
    for (size_t i = 0; i < COUNT_OF(wrappers);)
        if (text_starts_with(name, wrappers[i])) {
            name += strlen(wrappers[i]);
            i = 0;
        } else {
            i++;
        }
    return name;
}

static void append_escaped(buffer *out, const char *text, const char *special) {
    for (; *text; text++)
        buffer_printf(out, "%s%c", strchr(special, *text) ? "\\" : "", *text);
}

static cJSON *take_string(buffer *text) {
    cJSON *string = must(cJSON_CreateString(text->size ? text->data : ""));
    buffer_free(text);
    return string;
}

cJSON *module_pattern(const char *mark, const char *bare) {
    buffer pattern = {0};
    buffer_append_text(&pattern, mark);
    for (size_t i = 0; i < COUNT_OF(wrappers); i++) {
        buffer_append_text(&pattern, i ? "|" : "(");
        append_escaped(&pattern, wrappers[i], ".");
    }
    buffer_append_text(&pattern, ")*");
    append_escaped(&pattern, bare, "." SPECIAL_BUT_DOT);
    buffer_append_text(&pattern, "(\\..*)?$");
    return take_string(&pattern);
}

/* transformers tries an entry both as a name's end and as a pattern for its start, and vLLM as plain text. So the dots
 * stay as they are. */
static cJSON *skip_entry(const char *wrapper, const char *bare) {
    buffer entry = {0};
    buffer_append_text(&entry, wrapper);
    append_escaped(&entry, bare, SPECIAL_BUT_DOT);
    return take_string(&entry);
}

cJSON *skip_list(const char *const *bare_names, size_t count) {
    cJSON *list = must(cJSON_CreateArray());
    for (size_t i = 0; i < count; i++) {
        cJSON_AddItemToArray(list, skip_entry("", bare_names[i]));
        bool may_hold_modules = !strchr(bare_names[i], '.') && strcmp(bare_names[i], "lm_head") != 0;
        if (may_hold_modules) cJSON_AddItemToArray(list, skip_entry(wrappers[0], bare_names[i]));
    }
    return list;
}
