#include "quantize/tokenizer_import_pipeline.h"

#include "common/json.h"
#include "quantize/tokenizer_import_regex.h"
#include "runtime/tokenizer/unicode.h"

#include <stdlib.h>

#define SENTENCEPIECE_SPACE "\u2581"

/* Digits goes by Rust's tables, which have these numbers of Unicode 17 too. */
#define DIGIT_PATTERN "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

typedef struct {
    tokenizer_section *section;
    piece_decoding *decoding;
    bool has_template, has_fused;
} pipeline;

/* Steps */

static bool add_step(tokenizer_section *section, step_row step, const char *text, const char *replacement,
                     qerror *err) {
    if (section->flags & TOKENIZER_BYTE_LEVEL) return fail(err, "this release implements nothing after ByteLevel");
    if (section->step_count == TOKENIZER_MAX_STEPS) return fail(err, "more than %d steps", TOKENIZER_MAX_STEPS);
    step.text = string_list_add(&section->texts, span_of_text(text));
    step.replacement = string_list_add(&section->texts, span_of_text(replacement));
    section->steps[section->step_count++] = step;
    return true;
}

static bool add_nfc(tokenizer_section *section, qerror *err) {
    return add_step(section, (step_row){.kind = STEP_NFC}, "", "", err);
}

static bool add_prepend(tokenizer_section *section, prepend_mode mode, const char *text, qerror *err) {
    return add_step(section, (step_row){.kind = STEP_PREPEND, .mode = mode}, text, "", err);
}

static bool add_replace(tokenizer_section *section, const char *from, const char *to, qerror *err) {
    return add_step(section, (step_row){.kind = STEP_REPLACE}, from, to, err);
}

static bool add_regex_split(tokenizer_section *section, const char *regex, split_mode mode, bool invert, qerror *err) {
    buffer pattern = {0};
    step_row step = {.kind = STEP_SPLIT, .mode = mode, .invert = invert};
    bool ok =
        regex_from_oniguruma(&pattern, regex, err) && add_step(section, step, span_of_buffer(&pattern).data, "", err);
    buffer_free(&pattern);
    return ok;
}

static bool add_literal_split(tokenizer_section *section, const char *text, split_mode mode, bool invert, qerror *err) {
    buffer pattern = {0};
    regex_from_literal(&pattern, text);
    bool ok = add_regex_split(section, span_of_buffer(&pattern).data, mode, invert, err);
    buffer_free(&pattern);
    return ok;
}

void import_word_split(tokenizer_section *section, const char *space) {
    size_t at = 0;
    unsigned code = (unsigned)unicode_next(span_of_text(space), &at);
    char *pattern = must_format("\\x{%X}+[^\\x{%X}]*", code, code);
    qerror ignored;
    add_regex_split(section, pattern, SPLIT_ISOLATED, false, &ignored);
    free(pattern);
}

/* `regex` may be NULL. */
static bool add_byte_level(tokenizer_section *section, bool prefix_space, const char *regex, qerror *err) {
    bool ok = (!prefix_space || add_prepend(section, PREPEND_IF_MISSING, " ", err)) &&
              (!regex || add_regex_split(section, regex, SPLIT_ISOLATED, false, err));
    section->flags |= TOKENIZER_BYTE_LEVEL;
    return ok;
}

/* Implied pipelines */

bool import_byte_level_pipeline(tokenizer_section *section, bool nfc, bool prefix_space, const char *regex,
                                qerror *err) {
    if (nfc && !add_nfc(section, err)) return false;
    section->normalizer_steps = (uint32_t)section->step_count;
    return add_byte_level(section, prefix_space, regex, err);
}

bool import_sentencepiece_pipeline(tokenizer_section *section, piece_decoding *decoding, bool dummy_prefix,
                                   qerror *err) {
    bool ok = (!dummy_prefix || add_prepend(section, PREPEND_ALWAYS, SENTENCEPIECE_SPACE, err)) &&
              add_replace(section, " ", SENTENCEPIECE_SPACE, err);
    section->normalizer_steps = (uint32_t)section->step_count;
    section->flags |= TOKENIZER_FUSE_UNKNOWN | (dummy_prefix ? TOKENIZER_STRIP_SPACE : 0);
    decoding->from = SENTENCEPIECE_SPACE;
    decoding->to = " ";
    return ok;
}

/* Fields that several components share */

static bool read_replacement(const cJSON *component, const char **from, const char **to, qerror *err) {
    const cJSON *pattern = json_member(component, "pattern");
    if (json_member(pattern, "Regex")) return fail(err, "this release does not implement a Regex pattern here");
    if (!json_need_text(pattern, "String", from, err) || !json_need_text(component, "content", to, err)) return false;
    return **from || fail(err, "the pattern is empty");
}

typedef enum { SCHEME_ALWAYS, SCHEME_FIRST, SCHEME_NEVER } prepend_scheme;

static bool read_metaspace(const cJSON *component, const char **space, int *scheme, qerror *err) {
    static const char *const schemes[] = {
        [SCHEME_ALWAYS] = "always", [SCHEME_FIRST] = "first", [SCHEME_NEVER] = "never"};
    bool prepends = true; /* the older spelling of the scheme */
    if (!json_need_text(component, "replacement", space, err) ||
        !json_get_bool(component, "add_prefix_space", &prepends, err))
        return false;
    span text = span_of_text(*space);
    size_t end = 0;
    if (text.size == 0 || unicode_next(text, &end) == INVALID_BYTE || end < text.size)
        return fail(err, "\"replacement\" must be one character");
    *scheme = prepends ? SCHEME_ALWAYS : SCHEME_NEVER;
    return !prepends || !json_member(component, "prepend_scheme") ||
           json_need_choice(component, "prepend_scheme", schemes, COUNT_OF(schemes), scheme, err);
}

/* Normalizers */

static bool import_nfc(pipeline *self, const cJSON *, qerror *err) {
    return add_nfc(self->section, err);
}

static bool import_prepend(pipeline *self, const cJSON *component, qerror *err) {
    const char *text = "";
    return json_need_text(component, "prepend", &text, err) && add_prepend(self->section, PREPEND_ALWAYS, text, err);
}

static bool import_replace(pipeline *self, const cJSON *component, qerror *err) {
    const char *from = "", *to = "";
    return read_replacement(component, &from, &to, err) && add_replace(self->section, from, to, err);
}

/* Pre-tokenizers */

static bool import_byte_level(pipeline *self, const cJSON *component, qerror *err) {
    bool add_prefix_space = true, use_regex = true;
    if (self->section->flags & TOKENIZER_BYTE_LEVEL) return fail(err, "it occurs twice");
    return json_get_bool(component, "add_prefix_space", &add_prefix_space, err) &&
           json_get_bool(component, "use_regex", &use_regex, err) &&
           add_byte_level(self->section, add_prefix_space, use_regex ? GPT2_PATTERN : NULL, err);
}

static bool import_digits(pipeline *self, const cJSON *component, qerror *err) {
    bool one_by_one = false;
    return json_get_bool(component, "individual_digits", &one_by_one, err) &&
           add_regex_split(self->section, DIGIT_PATTERN, one_by_one ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS, false, err);
}

static bool import_split(pipeline *self, const cJSON *component, qerror *err) {
    static const char *const modes[SPLIT_MODES] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    int mode = 0;
    bool invert = false;
    if (!json_need_choice(component, "behavior", modes, SPLIT_MODES, &mode, err) ||
        !json_get_bool(component, "invert", &invert, err))
        return false;
    const cJSON *pattern = json_member(component, "pattern");
    const char *regex = json_text(pattern, "Regex"), *literal = json_text(pattern, "String");
    if (regex) return add_regex_split(self->section, regex, (split_mode)mode, invert, err);
    if (literal) return add_literal_split(self->section, literal, (split_mode)mode, invert, err);
    return fail(err, "\"pattern\" must hold a \"Regex\" or a \"String\"");
}

/* The tokenizers library tells the start of the text by each character's original offset, which these steps blur. */
static bool blurs_start(const tokenizer_section *section) {
    for (size_t i = 0; i < section->step_count; i++) {
        const step_row *step = &section->steps[i];
        bool swaps_one_byte = string_list_get(&section->texts, step->text).size == 1 &&
                              string_list_get(&section->texts, step->replacement).size > 0;
        if (step->kind == STEP_SPLIT || (step->kind == STEP_REPLACE && !swaps_one_byte)) return true;
    }
    return false;
}

static bool import_metaspace(pipeline *self, const cJSON *component, qerror *err) {
    const char *space = "";
    int scheme = 0;
    bool split = true;
    if (!read_metaspace(component, &space, &scheme, err) || !json_get_bool(component, "split", &split, err))
        return false;
    if (scheme == SCHEME_FIRST && blurs_start(self->section))
        return fail(err, "this release does not implement \"first\" after a step that splits or shortens the text");
    prepend_mode mode = scheme == SCHEME_FIRST ? PREPEND_AT_START_IF_MISSING : PREPEND_IF_MISSING;
    return add_replace(self->section, " ", space, err) &&
           (scheme == SCHEME_NEVER || add_prepend(self->section, mode, space, err)) &&
           (!split || add_literal_split(self->section, space, SPLIT_MERGED_WITH_NEXT, false, err));
}

/* Post-processors */

static bool add_template_token(const cJSON *component, const cJSON *item, uint32_t *ids, size_t *count, qerror *err) {
    const char *name = json_text(json_member(item, "SpecialToken"), "id");
    if (!name) return fail(err, "\"single\" may hold only special tokens, and the sequence A once");
    const cJSON *list = json_member(json_member(json_member(component, "special_tokens"), name), "ids"), *id;
    if (!cJSON_IsArray(list)) return fail(err, "\"special_tokens\" has no ids for \"%s\"", name);
    cJSON_ArrayForEach(id, list) {
        if (!json_is_count(id, TOKENIZER_MAX_TOKENS - 1)) return fail(err, "\"%s\" has an invalid id", name);
        if (*count == TOKENIZER_MAX_FRAME_TOKENS)
            return fail(err, "it adds more than %d tokens on one side", TOKENIZER_MAX_FRAME_TOKENS);
        ids[(*count)++] = (uint32_t)id->valuedouble;
    }
    return true;
}

static bool import_template(pipeline *self, const cJSON *component, qerror *err) {
    tokenizer_section *section = self->section;
    if (self->has_template) return fail(err, "it occurs twice");
    self->has_template = true;
    bool after_text = false;
    const cJSON *single = json_member(component, "single"), *item;
    cJSON_ArrayForEach(item, single) {
        const char *sequence = json_text(json_member(item, "Sequence"), "id");
        uint32_t *ids = after_text ? section->suffix_ids : section->prefix_ids;
        size_t *count = after_text ? &section->suffix_count : &section->prefix_count;
        if (!after_text && sequence && strcmp(sequence, "A") == 0)
            after_text = true;
        else if (!add_template_token(component, item, ids, count, err))
            return false;
    }
    return after_text || fail(err, "\"single\" lacks the sequence A");
}

/* Decoders. A piece is fixed for each token, so a decoder must work token by token, but for one Strip at the end. */

static bool set_piece_replacement(pipeline *self, const char *from, const char *to, qerror *err) {
    if (self->decoding->from || self->decoding->byte_fallback || self->has_fused)
        return fail(err, "this release implements it only as the first decoder");
    if (strlen(to) > strlen(from)) return fail(err, "this release implements no replacement that lengthens a token");
    self->decoding->from = arena_format(&self->section->pool, "%s", from);
    self->decoding->to = arena_format(&self->section->pool, "%s", to);
    return true;
}

static bool import_replace_decoder(pipeline *self, const cJSON *component, qerror *err) {
    const char *from = "", *to = "";
    return read_replacement(component, &from, &to, err) && set_piece_replacement(self, from, to, err);
}

static bool import_metaspace_decoder(pipeline *self, const cJSON *component, qerror *err) {
    const char *space = "";
    int scheme = 0;
    if (!read_metaspace(component, &space, &scheme, err)) return false;
    if (scheme != SCHEME_NEVER) self->section->flags |= TOKENIZER_STRIP_SPACE;
    return set_piece_replacement(self, space, " ", err);
}

static bool import_byte_fallback(pipeline *self, const cJSON *, qerror *err) {
    self->decoding->byte_fallback = true;
    return !self->has_fused || fail(err, "this release implements it only before Fuse");
}

static bool import_fuse(pipeline *self, const cJSON *, qerror *) {
    self->has_fused = true;
    return true;
}

static bool import_strip(pipeline *self, const cJSON *component, qerror *err) {
    const char *content = "";
    uint32_t start = 0, stop = 0;
    if (!json_need_text(component, "content", &content, err) ||
        !json_get_u32(component, "start", 0, UINT32_MAX, &start, err) ||
        !json_get_u32(component, "stop", 0, UINT32_MAX, &stop, err))
        return false;
    if (!self->has_fused || self->section->flags & TOKENIZER_STRIP_SPACE || strcmp(content, " ") != 0 || start > 1 ||
        stop > 0)
        return fail(err, "this release implements it only after Fuse, for one leading space");
    if (start) self->section->flags |= TOKENIZER_STRIP_SPACE;
    return true;
}

static bool import_byte_level_decoder(pipeline *self, const cJSON *, qerror *err) {
    return self->section->flags & TOKENIZER_BYTE_LEVEL || fail(err, "it needs the ByteLevel pre-tokenizer");
}

/* Stages */

typedef struct {
    const char *type;
    bool (*import)(pipeline *self, const cJSON *component, qerror *err); /* NULL if it changes no id */
} component_row;

typedef struct {
    const char *key, *sequence_key;
    component_row components[7]; /* ends with a NULL type */
} stage_row;

static const stage_row normalizer = {
    "normalizer",
    "normalizers",
    {{"NFC", import_nfc}, {"Prepend", import_prepend}, {"Replace", import_replace}},
};

static const stage_row pre_tokenizer = {
    "pre_tokenizer",
    "pretokenizers",
    {
        {"ByteLevel", import_byte_level},
        {"Digits", import_digits},
        {"Split", import_split},
        {"Metaspace", import_metaspace},
    },
};

static const stage_row post_processor = {
    "post_processor",
    "processors",
    {{"ByteLevel", NULL}, {"TemplateProcessing", import_template}},
};

static const stage_row decoder = {
    "decoder",
    "decoders",
    {
        {"ByteLevel", import_byte_level_decoder},
        {"Replace", import_replace_decoder},
        {"Metaspace", import_metaspace_decoder},
        {"ByteFallback", import_byte_fallback},
        {"Fuse", import_fuse},
        {"Strip", import_strip},
    },
};

static bool import_component(pipeline *self, const stage_row *stage, const cJSON *component, qerror *err) {
    const char *type = "";
    if (!json_need_text(component, "type", &type, err)) return false;
    if (strcmp(type, "Sequence") == 0) {
        const cJSON *list = json_member(component, stage->sequence_key), *item;
        if (!cJSON_IsArray(list)) return fail(err, "a Sequence needs the list \"%s\"", stage->sequence_key);
        cJSON_ArrayForEach(item, list) {
            if (!import_component(self, stage, item, err)) return false;
        }
        return true;
    }
    for (const component_row *row = stage->components; row->type; row++)
        if (strcmp(row->type, type) == 0)
            return !row->import || row->import(self, component, err) || fail_in(err, "%s", type);
    return fail(err, "this release does not implement \"%s\"", type);
}

static bool import_stage(pipeline *self, const stage_row *stage, const cJSON *tokenizer_json, qerror *err) {
    const cJSON *component = json_member(tokenizer_json, stage->key);
    return !component || import_component(self, stage, component, err) || fail_in(err, "%s", stage->key);
}

bool import_pipeline(const cJSON *tokenizer_json, tokenizer_section *section, piece_decoding *decoding, qerror *err) {
    pipeline self = {.section = section, .decoding = decoding};
    if (!import_stage(&self, &normalizer, tokenizer_json, err)) return false;
    section->normalizer_steps = (uint32_t)section->step_count;
    if (!import_stage(&self, &pre_tokenizer, tokenizer_json, err) ||
        !import_stage(&self, &post_processor, tokenizer_json, err) ||
        !import_stage(&self, &decoder, tokenizer_json, err))
        return false;
    if (section->flags & TOKENIZER_BYTE_LEVEL && (decoding->from || decoding->byte_fallback))
        return fail(err, "decoder: the ByteLevel pre-tokenizer needs the ByteLevel decoder alone");
    return true;
}
