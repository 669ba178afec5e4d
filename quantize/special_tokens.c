#include "quantize/special_tokens.h"

#include <stdlib.h>

enum { BAICHUAN_USER_ID = 195, BAICHUAN_ASSISTANT_ID = 196 };

/* Tokens that are listed with their ids */

bool special_tokens_are_listed(const text_settings *settings) {
    const cJSON *decoder = json_member(settings->tokenizer_config, "added_tokens_decoder");
    return cJSON_GetArraySize(decoder) || cJSON_GetArraySize(settings->added_tokens);
}

/* Without a tokenizer.json, transformers cuts such tokens out of the text before it normalizes, whatever they say. */
static bool add_listed(tokenizer_draft *draft, const char *spelling, uint32_t id, uint32_t flags, bool special,
                       qerror *err) {
    uint32_t known = draft_find(draft, span_of_text(spelling));
    if (known == NO_TOKEN && !draft_add_token(draft, span_of_text(spelling), id, false, err)) return false;
    if (known != NO_TOKEN && known != id)
        return fail(err, "\"%.64s\" has id %u here, and %u in the vocabulary", spelling, id, known);
    if (special || !draft->tokens[id].added) draft_mark_added(draft, id, flags & ~(uint32_t)ADDED_NORMALIZED, special);
    return true;
}

/* An id is the key of each. */
static bool add_decoder_entries(tokenizer_draft *draft, const cJSON *decoder, qerror *err) {
    if (!cJSON_IsObject(decoder)) return fail(err, "expected an object");
    const cJSON *entry;
    cJSON_ArrayForEach(entry, decoder) {
        char *end;
        unsigned long id = strtoul(entry->string, &end, 10);
        const char *spelling = saved_token_spelling(entry);
        uint32_t flags = 0;
        bool special = false;
        if (end == entry->string || *end || id >= TOKENIZER_MAX_TOKENS || !spelling)
            return fail(err, "\"%.64s\" must be an id below %d, with a token", entry->string, TOKENIZER_MAX_TOKENS);
        if (!draft_read_added_flags(entry, &flags, &special, err) ||
            !add_listed(draft, spelling, (uint32_t)id, flags, special, err))
            return false;
    }
    return true;
}

/* A spelling is the key of each. */
static bool add_older_entries(tokenizer_draft *draft, const cJSON *entries, qerror *err) {
    const cJSON *entry;
    cJSON_ArrayForEach(entry, entries) {
        if (!json_is_count(entry, TOKENIZER_MAX_TOKENS - 1))
            return fail(err, "the id of \"%.64s\" must be a whole number below %d", entry->string,
                        TOKENIZER_MAX_TOKENS);
        if (!add_listed(draft, entry->string, (uint32_t)entry->valuedouble, 0, false, err)) return false;
    }
    return true;
}

static bool add_all_listed(tokenizer_draft *draft, const text_settings *settings, qerror *err) {
    const cJSON *decoder = json_member(settings->tokenizer_config, "added_tokens_decoder");
    if (decoder)
        return add_decoder_entries(draft, decoder, err) || fail_in(err, "tokenizer_config.json: added_tokens_decoder");
    return add_older_entries(draft, settings->added_tokens, err) || fail_in(err, "added_tokens.json");
}

/* Roles */

static bool has_token(const tokenizer_draft *draft, uint32_t id) {
    return id < draft->id_limit && draft->tokens[id].spelling;
}

static uint32_t configured_id(const text_settings *settings, const char *key, uint32_t otherwise) {
    for (size_t i = 0; i < ID_SOURCES; i++) {
        const cJSON *id = json_member(text_settings_id_source(settings, i), key);
        if (json_is_count(id, TOKENIZER_MAX_TOKENS - 1)) return (uint32_t)id->valuedouble;
    }
    return otherwise;
}

/* The tokenizer's own id goes first, since a config often has just the default of its class. */
static void suggest_role(const tokenizer_draft *draft, text_settings *settings, const char *role, uint32_t own_id,
                         const char *id_key) {
    uint32_t configured = configured_id(settings, id_key, NO_TOKEN);
    if (has_token(draft, own_id))
        text_settings_suggest(settings, role, draft->tokens[own_id].spelling);
    else if (has_token(draft, configured) && draft->tokens[configured].added)
        text_settings_suggest(settings, role, draft->tokens[configured].spelling);
}

/* Baichuan opens each turn with an ordinary piece. As a special token, it cannot come from a message. */
static void reserve_turn_token(tokenizer_draft *draft, text_settings *settings, const char *role, uint32_t id) {
    if (!has_token(draft, id)) return;
    draft_mark_added(draft, id, 0, true);
    text_settings_suggest(settings, role, draft->tokens[id].spelling);
}

void special_tokens_name_roles(tokenizer_draft *draft, text_settings *settings) {
    suggest_role(draft, settings, "bos_token", draft->bos_id, "bos_token_id");
    suggest_role(draft, settings, "eos_token", draft->eos_id, "eos_token_id");
    suggest_role(draft, settings, "unk_token", draft->section.unknown_id, "unk_token_id");
    if (!text_settings_is_family(settings, "baichuan")) return;
    reserve_turn_token(draft, settings, "user_token", configured_id(settings, "user_token_id", BAICHUAN_USER_ID));
    reserve_turn_token(draft, settings, "assistant_token",
                       configured_id(settings, "assistant_token_id", BAICHUAN_ASSISTANT_ID));
}

/* Tokens that are named by their spellings. As in transformers, a new one gets the next id. */

static bool make_special(tokenizer_draft *draft, const cJSON *tokens, qerror *err) {
    const cJSON *token;
    cJSON_ArrayForEach(token, tokens) {
        const char *spelling = saved_token_spelling(token);
        if (!spelling) continue;
        uint32_t id = draft_find(draft, span_of_text(spelling));
        if (id == NO_TOKEN) {
            id = draft->id_limit;
            if (!draft_add_token(draft, span_of_text(spelling), id, false, err)) return false;
        }
        const draft_token *known = &draft->tokens[id];
        uint32_t flags = known->added ? draft->section.added[known->added - 1].flags : 0;
        draft_mark_added(draft, id, flags & ADDED_NORMALIZED ? 0 : flags, true);
    }
    return true;
}

static bool make_all_special(tokenizer_draft *draft, const text_settings *settings, qerror *err) {
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    bool ok = make_special(draft, settings->roles, err);
    for (size_t i = 0; ok && i < COUNT_OF(lists); i++)
        ok = make_special(draft, json_member(settings->tokenizer_config, lists[i]), err) &&
             make_special(draft, json_member(settings->special_tokens_map, lists[i]), err);
    return ok;
}

static bool find_role(const tokenizer_draft *draft, const text_settings *settings, const char *role, uint32_t *id) {
    const char *spelling = json_text(settings->roles, role);
    if (spelling) *id = draft_find(draft, span_of_text(spelling));
    return spelling != NULL;
}

static bool frame_texts(tokenizer_draft *draft, const text_settings *settings, qerror *err) {
    tokenizer_section *section = &draft->section;
    bool adds_bos = draft->adds_bos, adds_eos = false;
    if (!json_get_bool(settings->tokenizer_config, "add_bos_token", &adds_bos, err) ||
        !json_get_bool(settings->tokenizer_config, "add_eos_token", &adds_eos, err))
        return fail_in(err, "tokenizer_config.json");
    section->prefix_count = adds_bos && find_role(draft, settings, "bos_token", section->prefix_ids);
    section->suffix_count = adds_eos && find_role(draft, settings, "eos_token", section->suffix_ids);
    return true;
}

bool special_tokens_add(tokenizer_draft *draft, text_settings *settings, qerror *err) {
    bool ok = add_all_listed(draft, settings, err);
    if (ok) special_tokens_name_roles(draft, settings);
    return (ok && make_all_special(draft, settings, err) && frame_texts(draft, settings, err)) ||
           fail_in(err, "%s", settings->source->folder);
}
