#include "quantize/tokenizer_import.h"

#include "common/json.h"

/* The tokenizers library numbers added tokens itself, whatever the file says. Where the two disagree, nobody can tell
 * which the model was trained with. */
static bool import_added_token(tokenizer_draft *draft, const cJSON *entry, span spelling, uint32_t *next_id,
                               qerror *err) {
    uint32_t id = 0, flags = 0;
    bool special = false;
    if (!json_need_u32(entry, "id", 0, TOKENIZER_MAX_TOKENS - 1, &id, err) ||
        !draft_read_added_flags(entry, &flags, &special, err))
        return false;
    uint32_t known = draft_find(draft, spelling), expected = known == NO_TOKEN ? (*next_id)++ : known;
    if (known != NO_TOKEN && draft->tokens[known].added) return fail(err, "it occurs twice");
    if (id != expected) return fail(err, "its id is %u, but the tokenizers library gives it %u", id, expected);
    if (known == NO_TOKEN && !draft_add_token(draft, spelling, id, false, err)) return false;
    draft_mark_added(draft, id, flags, special);
    return true;
}

static bool import_added_tokens(tokenizer_draft *draft, const cJSON *list, uint32_t next_id, qerror *err) {
    if (list && !cJSON_IsArray(list)) return fail(err, "expected a list");
    const cJSON *entry;
    cJSON_ArrayForEach(entry, list) {
        const char *spelling = "";
        if (!json_need_text(entry, "content", &spelling, err)) return false;
        if (*spelling && !import_added_token(draft, entry, span_of_text(spelling), &next_id, err))
            return fail_in(err, "\"%.64s\"", spelling);
    }
    return true;
}

/* A merge is written "left right" or ["left", "right"]. */
static bool import_merge(tokenizer_draft *draft, const cJSON *entry, qerror *err) {
    if (cJSON_IsString(entry)) return draft_add_merge_line(draft, span_of_text(entry->valuestring), err);
    if (!cJSON_IsArray(entry) || cJSON_GetArraySize(entry) != 2 || !cJSON_IsString(entry->child) ||
        !cJSON_IsString(entry->child->next))
        return fail(err, "expected two tokens");
    return draft_add_merge(draft, span_of_text(entry->child->valuestring),
                           span_of_text(entry->child->next->valuestring), err);
}

static bool import_merges(tokenizer_draft *draft, const cJSON *list, qerror *err) {
    if (!cJSON_IsArray(list)) return fail(err, "\"merges\" must be a list");
    const cJSON *entry;
    cJSON_ArrayForEach(entry, list) {
        if (!import_merge(draft, entry, err)) return fail_in(err, "merge %zu", draft->section.merge_count + 1);
    }
    return true;
}

static bool refuse_unknown_options(const cJSON *model, qerror *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = "BPE"; /* old files do not say */
    double dropout = 0;
    if (!json_get_text(model, "type", &type, err)) return false;
    if (strcmp(type, "BPE") != 0) return fail(err, "this release does not implement \"%s\"", type);
    if (!json_get_number(model, "dropout", 0, 1, &dropout, err)) return false;
    if (dropout > 0) return fail(err, "this release does not implement \"dropout\"");
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        const char *affix = "";
        if (!json_get_text(model, affixes[i], &affix, err)) return false;
        if (*affix) return fail(err, "this release does not implement \"%s\"", affixes[i]);
    }
    return true;
}

static bool import_options(tokenizer_draft *draft, const cJSON *model, qerror *err) {
    tokenizer_section *section = &draft->section;
    const char *unknown = NULL;
    bool fuse_unknown = false, byte_fallback = false, byte_level = section->flags & TOKENIZER_BYTE_LEVEL;
    if (!json_get_text(model, "unk_token", &unknown, err) || !json_get_bool(model, "fuse_unk", &fuse_unknown, err) ||
        !json_get_bool(model, "byte_fallback", &byte_fallback, err) ||
        !json_get_bool(model, "ignore_merges", &draft->ignore_merges, err))
        return false;
    if (draft->ignore_merges && !byte_level)
        return fail(err, "this release implements \"ignore_merges\" only with ByteLevel");
    draft_find_alphabet(draft, byte_fallback && !byte_level);
    section->flags |= fuse_unknown ? TOKENIZER_FUSE_UNKNOWN : 0;
    if (!draft_lacks_a_byte(draft)) return true; /* nothing is ever unknown */
    if (byte_fallback && byte_level)
        return fail(err, "this release does not implement \"byte_fallback\" with ByteLevel");
    return !unknown || draft_need(draft, span_of_text(unknown), &section->unknown_id, err) || fail_in(err, "unk_token");
}

static bool import_model(tokenizer_draft *draft, const cJSON *model, qerror *err) {
    if (!cJSON_IsObject(model)) return fail(err, "expected an object");
    return refuse_unknown_options(model, err) &&
           (draft_add_vocabulary(draft, json_member(model, "vocab"), err) || fail_in(err, "vocab")) &&
           import_merges(draft, json_member(model, "merges"), err) && import_options(draft, model, err);
}

bool import_tokenizer_json(tokenizer_draft *draft, const cJSON *tokenizer_json, qerror *err) {
    const cJSON *model = json_member(tokenizer_json, "model");
    if (!import_pipeline(tokenizer_json, &draft->section, &draft->decoding, err)) return false;
    if (!import_model(draft, model, err)) return fail_in(err, "model");
    if (draft->section.prefix_count) draft->bos_id = draft->section.prefix_ids[0];
    uint32_t model_tokens = (uint32_t)cJSON_GetArraySize(json_member(model, "vocab"));
    return import_added_tokens(draft, json_member(tokenizer_json, "added_tokens"), model_tokens, err) ||
           fail_in(err, "added_tokens");
}
