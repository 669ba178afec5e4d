#include "quantize/text_settings.h"

const char *saved_token_spelling(const cJSON *token) {
    const char *spelling = cJSON_IsString(token) ? token->valuestring : json_text(token, "content");
    return spelling && *spelling ? spelling : NULL;
}

/* special_tokens_map.json wins, unless tokenizer_config.json is of the newer kind that lists the added tokens. */
static void read_role(text_settings *self, const char *role) {
    const cJSON *mapped = json_member(self->special_tokens_map, role);
    const cJSON *configured = cJSON_GetObjectItemCaseSensitive(self->tokenizer_config, role);
    bool is_newer = json_member(self->tokenizer_config, "added_tokens_decoder") && saved_token_spelling(configured);
    const char *spelling = saved_token_spelling(mapped && !is_newer ? mapped : configured);
    if (spelling)
        cJSON_AddStringToObject(self->roles, role, spelling);
    else if (cJSON_IsNull(configured))
        cJSON_AddNullToObject(self->roles, role);
}

bool text_settings_read(text_settings *self, checkpoint *source, qerror *err) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "pad_token",
                                        "sep_token", "cls_token", "mask_token"};
    *self = (text_settings){source, .roles = must(cJSON_CreateObject())};
    if (!checkpoint_read_json(source, "tokenizer_config.json", &self->tokenizer_config, err) ||
        !checkpoint_read_json(source, "special_tokens_map.json", &self->special_tokens_map, err) ||
        !checkpoint_read_json(source, "added_tokens.json", &self->added_tokens, err) ||
        !checkpoint_read_json(source, "generation_config.json", &self->generation_config, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        read_role(self, roles[i]);
    return true;
}

void text_settings_free(text_settings *self) {
    cJSON_Delete(self->tokenizer_config);
    cJSON_Delete(self->special_tokens_map);
    cJSON_Delete(self->added_tokens);
    cJSON_Delete(self->generation_config);
    cJSON_Delete(self->roles);
}

void text_settings_suggest(text_settings *self, const char *role, const char *spelling) {
    if (!cJSON_GetObjectItemCaseSensitive(self->roles, role)) cJSON_AddStringToObject(self->roles, role, spelling);
}

const cJSON *text_settings_id_source(const text_settings *self, size_t index) {
    const cJSON *config = self->source->config;
    const cJSON *const sources[ID_SOURCES] = {self->generation_config, config, json_member(config, "text_config")};
    return sources[index];
}

bool text_settings_is_family(const text_settings *self, const char *model_type_prefix) {
    return text_starts_with(checkpoint_architecture(self->source), model_type_prefix);
}

bool text_settings_is_meta_layout(const text_settings *self) {
    return checkpoint_find(self->source, "tok_embeddings.weight");
}
