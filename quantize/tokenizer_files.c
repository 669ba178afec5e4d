#include "quantize/tokenizer_files.h"

#include "common/text_file.h"
#include "common/wrong_file.h"
#include "quantize/special_tokens.h"
#include "quantize/tokenizer_import.h"

#define MAX_FILE_BYTES ((size_t)64 << 20) /* of a tokenizer.model or a merges.txt */

static bool read_file(const char *path, buffer *bytes, qerror *err) {
    return file_read_expected(path, "a tokenizer", MAX_FILE_BYTES, bytes, err);
}

static bool import_json_file(tokenizer_draft *draft, text_settings *settings, const char *path, qerror *err) {
    cJSON *json = json_read_object(path, err);
    bool ok = json && (import_tokenizer_json(draft, json, err) || fail_in(err, "%s", path));
    cJSON_Delete(json);
    if (ok) special_tokens_name_roles(draft, settings);
    return ok;
}

/* It starts with the key of its first piece, which is a line feed. */
static bool is_sentencepiece(span bytes) {
    return span_starts_with(bytes, span_of_text("\n"));
}

static bool import_model_bytes(tokenizer_draft *draft, const text_settings *settings, span bytes, qerror *err) {
    bool allows_prefix = !cJSON_IsFalse(json_member(settings->tokenizer_config, "add_prefix_space"));
    if (is_sentencepiece(bytes)) return import_sentencepiece(draft, bytes, allows_prefix, err);
    return import_tiktoken(draft, bytes, err) &&
           (special_tokens_are_listed(settings) || import_llama3_special_tokens(draft, err));
}

static bool import_model_file(tokenizer_draft *draft, text_settings *settings, const char *path, qerror *err) {
    buffer bytes = {0};
    bool ok = read_file(path, &bytes, err) &&
              (import_model_bytes(draft, settings, span_of_buffer(&bytes), err) || fail_in(err, "%s", path));
    buffer_free(&bytes);
    if (text_settings_is_family(settings, "baichuan")) draft->adds_bos = false;
    return ok && special_tokens_add(draft, settings, err);
}

/* vocab.json and merges.txt leave the pipeline to the tokenizer's class, or else to the family. */
static bool import_implied_pipeline(tokenizer_draft *draft, const text_settings *settings, qerror *err) {
    const char *name = json_text(settings->tokenizer_config, "tokenizer_class");
    bool is_qwen = name ? text_starts_with(name, "Qwen2Tokenizer") : text_settings_is_family(settings, "qwen");
    if (name && !is_qwen && !text_starts_with(name, "GPT2Tokenizer"))
        return fail(err, "this release reads it for GPT2Tokenizer and Qwen2Tokenizer, not for %s; add a tokenizer.json",
                    name);
    bool prefix_space = cJSON_IsTrue(json_member(settings->tokenizer_config, "add_prefix_space"));
    const char *pattern = is_qwen ? GPT4_PATTERN("\\p{N}") : GPT2_PATTERN;
    return import_byte_level_pipeline(&draft->section, is_qwen, prefix_space, pattern, err);
}

static bool import_vocabulary_file(tokenizer_draft *draft, const text_settings *settings, const char *path,
                                   qerror *err) {
    cJSON *json = json_read_object(path, err);
    bool ok = json && ((import_implied_pipeline(draft, settings, err) && draft_add_vocabulary(draft, json, err)) ||
                       fail_in(err, "%s", path));
    cJSON_Delete(json);
    return ok;
}

static bool import_merges_file(tokenizer_draft *draft, checkpoint *source, qerror *err) {
    const char *path = checkpoint_file(source, "merges.txt");
    if (!path) return fail(err, "%s: vocab.json needs merges.txt, which is missing; download it", source->folder);
    buffer text = {0};
    bool ok = read_file(path, &text, err) && text_check(text.data, text.size, path, err) &&
              (import_merges_text(draft, span_of_buffer(&text), err) || fail_in(err, "%s", path));
    buffer_free(&text);
    return ok;
}

static bool import_file_pair(tokenizer_draft *draft, text_settings *settings, const char *path, qerror *err) {
    if (!import_vocabulary_file(draft, settings, path, err) || !import_merges_file(draft, settings->source, err))
        return false;
    draft_find_alphabet(draft, false);
    bool is_opt = text_settings_is_family(settings, "opt");
    draft->bos_id = draft->eos_id = draft_find(draft, span_of_text(is_opt ? "</s>" : "<|endoftext|>"));
    draft->adds_bos = is_opt;
    return special_tokens_add(draft, settings, err);
}

bool tokenizer_files_import(text_settings *settings, buffer *section, qerror *err) {
    static const struct {
        const char *name;
        bool (*import)(tokenizer_draft *draft, text_settings *settings, const char *path, qerror *err);
        bool only_for_meta;
    } kinds[] = {
        {"tokenizer.json", import_json_file, false},
        {"tokenizer.model", import_model_file, false},
        {"vocab.json", import_file_pair, false},
        {"../tokenizer.model", import_model_file, true}, /* the download of Llama 2 has one for all its sizes */
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        const char *path = checkpoint_file(settings->source, kinds[i].name);
        if (!path || (kinds[i].only_for_meta && !text_settings_is_meta_layout(settings))) continue;
        tokenizer_draft draft;
        draft_start(&draft);
        bool ok = kinds[i].import(&draft, settings, path, err) &&
                  (draft_finish(&draft, section, err) || fail_in(err, "%s", path));
        draft_free(&draft);
        return ok;
    }
    return true;
}
