#include "quantize/generation_import.h"

#include "runtime/sampler.h"

enum { TRANSFORMERS_TOP_K = 50 };

/* Adds `value` to `list` or, if it is itself a list, each of its members. */
static bool add_one_or_many(cJSON *list, const cJSON *value, cJSON_bool (*is_right)(const cJSON *)) {
    bool is_list = cJSON_IsArray(value);
    for (const cJSON *item = is_list ? value->child : value; item; item = is_list ? item->next : NULL) {
        if (!is_right(item)) return false;
        cJSON_AddItemToArray(list, cJSON_Duplicate(item, false));
    }
    return true;
}

static bool fill_stops(const text_settings *settings, const tokenizer *encoder, const cJSON *chat_stops, cJSON *section,
                       qerror *err) {
    cJSON *ids = cJSON_AddArrayToObject(section, "eos_tokens");
    cJSON *strings = cJSON_AddArrayToObject(section, "stop_strings");
    for (size_t i = 0; i < ID_SOURCES; i++)
        if (!add_one_or_many(ids, json_member(text_settings_id_source(settings, i), "eos_token_id"), cJSON_IsNumber))
            return fail(err, "\"eos_token_id\" must be an id or a list of ids");
    const char *spelling = encoder ? json_text(settings->roles, "eos_token") : NULL;
    int32_t eos = spelling ? tokenizer_find(encoder, spelling) : -1;
    if (eos >= 0) cJSON_AddItemToArray(ids, cJSON_CreateNumber(eos));
    const cJSON *stop;
    cJSON_ArrayForEach(stop, chat_stops) {
        /* The model can write an ordinary token's text with other tokens too. */
        int32_t id = tokenizer_find(encoder, stop->valuestring);
        if (tokenizer_is_special(encoder, id))
            cJSON_AddItemToArray(ids, cJSON_CreateNumber(id));
        else
            cJSON_AddItemToArray(strings, cJSON_Duplicate(stop, false));
    }
    return add_one_or_many(strings, json_member(settings->generation_config, "stop_strings"), cJSON_IsString) ||
           fail(err, "\"stop_strings\" must be a string or a list of strings");
}

static bool fill_sampling(const cJSON *config, cJSON *section, qerror *err) {
    bool sample = false;
    sampling settings = PLAIN_SAMPLING;
    if (!json_get_bool(config, "do_sample", &sample, err)) return false;
    if (sample) settings.top_k = TRANSFORMERS_TOP_K;
    if (!sampling_from_json(config, &settings, err)) return false;
    cJSON_AddBoolToObject(section, "do_sample", sample);
    sampling_to_json(&settings, section);
    return true;
}

cJSON *generation_import(const text_settings *settings, const tokenizer *encoder, const cJSON *chat_stops,
                         qerror *err) {
    cJSON *section = must(cJSON_CreateObject());
    if (fill_stops(settings, encoder, chat_stops, section, err) &&
        fill_sampling(settings->generation_config, section, err))
        return section;
    cJSON_Delete(section);
    error_add_context(err, "%s: %sconfig.json", settings->source->folder,
                      settings->generation_config ? "generation_" : "");
    return NULL;
}
