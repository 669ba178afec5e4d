#include "quantize/tokenizer_import.h"

#include "common/json.h"
#include "quantize/tokenizer_import_pipeline.h"
#include "runtime/tokenizer/hash_index.h"
#include "runtime/tokenizer/rewrite.h"
#include "runtime/tokenizer/tokenizer.h"
#include "runtime/tokenizer/unicode.h"

#include <stdio.h>
#include <stdlib.h>

enum { BYTE_ALPHABET_END = 256 + 68 }; /* the code points that byte-level vocabularies are spelled in */

typedef struct {
    const char *spelling; /* borrowed from the JSON; NULL for an id with no token */
    bool in_model, added, special;
} token_entry;

typedef struct {
    tokenizer_section section;
    piece_decoding decoding;
    bool byte_level, byte_fallback, ignore_merges;
    token_entry *tokens; /* by id */
    uint32_t id_limit, model_tokens;
    hash_index by_spelling;
    int byte_of_code[BYTE_ALPHABET_END]; /* -1 outside the alphabet */
    buffer scratch;
} importer;

/* Tokens */

static uint32_t find_token(const importer *self, span spelling) {
    const hash_index *index = &self->by_spelling;
    for (uint32_t id = hash_index_first(index, hash_index_key(index, spelling)); id != NO_ROW;
         id = hash_index_next(index, id))
        if (span_equals(span_of_text(self->tokens[id].spelling), spelling)) return id;
    return NO_TOKEN;
}

static bool add_token(importer *self, const char *spelling, uint32_t id, qerror *err) {
    if (self->tokens[id].spelling)
        return fail(err, "\"%s\" and \"%s\" both have id %u", self->tokens[id].spelling, spelling, id);
    self->tokens[id].spelling = spelling;
    self->id_limit = MAX_OF(self->id_limit, id + 1);
    hash_index_add(&self->by_spelling, hash_index_key(&self->by_spelling, span_of_text(spelling)), id);
    return true;
}

static bool import_vocabulary(importer *self, const cJSON *vocabulary, size_t added_count, qerror *err) {
    if (!cJSON_IsObject(vocabulary) || !vocabulary->child) return fail(err, "expected an object of tokens and ids");
    size_t highest = 0;
    const cJSON *token;
    cJSON_ArrayForEach(token, vocabulary) {
        if (!json_is_count(token, TOKENIZER_MAX_TOKENS - 1))
            return fail(err, "the id of \"%s\" must be a whole number below %d", token->string, TOKENIZER_MAX_TOKENS);
        highest = MAX_OF(highest, (size_t)token->valuedouble);
    }
    self->tokens = must_alloc(highest + 1 + added_count, sizeof *self->tokens);
    hash_index_init(&self->by_spelling, highest + 1 + added_count);
    cJSON_ArrayForEach(token, vocabulary) {
        uint32_t id = (uint32_t)token->valuedouble;
        if (find_token(self, span_of_text(token->string)) != NO_TOKEN)
            return fail(err, "\"%s\" occurs twice", token->string);
        if (!add_token(self, token->string, id, err)) return false;
        self->tokens[id].in_model = true;
        self->model_tokens++;
    }
    return true;
}

static bool read_added_flags(const cJSON *entry, uint32_t *flags, qerror *err) {
    static const struct {
        const char *key;
        uint32_t flag;
    } fields[] = {
        {"normalized", ADDED_NORMALIZED},
        {"lstrip", ADDED_STRIP_LEFT},
        {"rstrip", ADDED_STRIP_RIGHT},
        {"single_word", ADDED_SINGLE_WORD},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        bool is_set = false;
        if (!json_get_bool(entry, fields[i].key, &is_set, err)) return false;
        *flags |= is_set ? fields[i].flag : 0;
    }
    return true;
}

/* The tokenizers library numbers added tokens itself, whatever the file says. Where the two disagree, nobody can tell
 * which the model was trained with. */
static bool import_added_token(importer *self, const cJSON *entry, const char *spelling, uint32_t *next_id,
                               qerror *err) {
    added_row row = {0};
    bool special = false;
    if (!json_need_u32(entry, "id", 0, TOKENIZER_MAX_TOKENS - 1, &row.id, err) ||
        !json_get_bool(entry, "special", &special, err) || !read_added_flags(entry, &row.flags, err))
        return false;
    uint32_t known = find_token(self, span_of_text(spelling)), expected = known == NO_TOKEN ? *next_id : known;
    if (known != NO_TOKEN && self->tokens[known].added) return fail(err, "it occurs twice");
    if (row.id != expected) return fail(err, "its id is %u, but the tokenizers library gives it %u", row.id, expected);
    if (known == NO_TOKEN) {
        if (!add_token(self, spelling, row.id, err)) return false;
        ++*next_id;
    }
    self->tokens[row.id].added = true;
    self->tokens[row.id].special = special;
    row.spelling = string_list_add(&self->section.texts, span_of_text(spelling));
    self->section.added[self->section.added_count++] = row;
    return true;
}

static bool import_added_tokens(importer *self, const cJSON *list, qerror *err) {
    if (list && !cJSON_IsArray(list)) return fail(err, "expected a list");
    self->section.added = arena_alloc(&self->section.pool, (size_t)cJSON_GetArraySize(list), sizeof(added_row));
    uint32_t next_id = self->model_tokens;
    const cJSON *entry;
    cJSON_ArrayForEach(entry, list) {
        const char *spelling = "";
        if (!json_need_text(entry, "content", &spelling, err)) return false;
        if (*spelling && !import_added_token(self, entry, spelling, &next_id, err))
            return fail_in(err, "\"%.64s\"", spelling);
    }
    return true;
}

/* Merges */

/* A merge is written "left right" or ["left", "right"]. */
static bool read_merge(const cJSON *entry, span *left, span *right) {
    if (cJSON_IsString(entry)) {
        const char *text = entry->valuestring, *space = strchr(text, ' ');
        if (!space || strchr(space + 1, ' ')) return false;
        *left = (span){text, (size_t)(space - text)};
        *right = span_of_text(space + 1);
        return true;
    }
    if (!cJSON_IsArray(entry) || cJSON_GetArraySize(entry) != 2) return false;
    if (!cJSON_IsString(entry->child) || !cJSON_IsString(entry->child->next)) return false;
    *left = span_of_text(entry->child->valuestring);
    *right = span_of_text(entry->child->next->valuestring);
    return true;
}

static bool need_token(const importer *self, span spelling, uint32_t *id, qerror *err) {
    *id = find_token(self, spelling);
    return *id != NO_TOKEN || fail(err, "\"%.*s\" is not in the vocabulary", (int)spelling.size, spelling.data);
}

static bool import_merge(importer *self, const cJSON *entry, merge_row *merge, qerror *err) {
    span left, right;
    if (!read_merge(entry, &left, &right)) return fail(err, "expected two tokens");
    buffer_truncate(&self->scratch, 0);
    span_append(&self->scratch, left);
    span_append(&self->scratch, right);
    return need_token(self, left, &merge->left, err) && need_token(self, right, &merge->right, err) &&
           need_token(self, span_of_buffer(&self->scratch), &merge->result, err);
}

static bool import_merges(importer *self, const cJSON *list, qerror *err) {
    tokenizer_section *section = &self->section;
    if (!cJSON_IsArray(list)) return fail(err, "\"merges\" must be a list");
    section->merges = arena_alloc(&section->pool, (size_t)cJSON_GetArraySize(list), sizeof(merge_row));
    const cJSON *entry;
    cJSON_ArrayForEach(entry, list) {
        if (cJSON_IsString(entry) && span_starts_with(span_of_text(entry->valuestring), span_of_text("#version")))
            continue;
        if (!import_merge(self, entry, &section->merges[section->merge_count++], err))
            return fail_in(err, "merge %zu", section->merge_count);
    }
    return true;
}

/* The model */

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

/* Printable Latin-1 bytes stand for themselves, and the others take the code points from 256 up. */
static void make_byte_alphabet(importer *self) {
    int next_code = BYTE_VALUES;
    for (int byte = 0; byte < BYTE_VALUES; byte++) {
        bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        self->byte_of_code[byte] = -1;
        self->byte_of_code[printable ? byte : next_code++] = byte;
    }
}

static int byte_of_character(const importer *self, int32_t code) {
    return code >= 0 && code < BYTE_ALPHABET_END ? self->byte_of_code[code] : -1;
}

static int compare_characters(const void *a, const void *b) {
    return (int)((const character_row *)a)->code - (int)((const character_row *)b)->code;
}

/* Finds the tokens that words start from: those of one character, and the fallback bytes. */
static void import_alphabet(importer *self) {
    tokenizer_section *section = &self->section;
    for (unsigned byte = 0; byte < BYTE_VALUES; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        section->byte_ids[byte] = self->byte_fallback ? find_token(self, span_of_text(name)) : NO_TOKEN;
    }
    section->characters = arena_alloc(&section->pool, self->model_tokens, sizeof(character_row));
    for (uint32_t id = 0; id < self->id_limit; id++) {
        if (!self->tokens[id].spelling || !*self->tokens[id].spelling) continue;
        span spelling = span_of_text(self->tokens[id].spelling);
        size_t end = 0;
        int32_t code = unicode_next(spelling, &end);
        if (end < spelling.size) continue;
        if (!self->byte_level)
            section->characters[section->character_count++] = (character_row){(uint32_t)code, id};
        else if (byte_of_character(self, code) >= 0)
            section->byte_ids[byte_of_character(self, code)] = id;
    }
    qsort(section->characters, section->character_count, sizeof(character_row), compare_characters);
}

static bool lacks_a_byte(const tokenizer_section *section) {
    for (size_t byte = 0; byte < BYTE_VALUES; byte++)
        if (section->byte_ids[byte] == NO_TOKEN) return true;
    return false;
}

static bool import_options(importer *self, const cJSON *model, qerror *err) {
    tokenizer_section *section = &self->section;
    const char *unknown = NULL;
    bool fuse_unknown = false, byte_fallback = false;
    if (!json_get_text(model, "unk_token", &unknown, err) || !json_get_bool(model, "fuse_unk", &fuse_unknown, err) ||
        !json_get_bool(model, "byte_fallback", &byte_fallback, err) ||
        !json_get_bool(model, "ignore_merges", &self->ignore_merges, err))
        return false;
    if (self->ignore_merges && !self->byte_level)
        return fail(err, "this release implements \"ignore_merges\" only with ByteLevel");
    self->byte_fallback = byte_fallback && !self->byte_level;
    import_alphabet(self);
    section->flags |= fuse_unknown ? TOKENIZER_FUSE_UNKNOWN : 0;
    section->unknown_id = NO_TOKEN;
    if (!lacks_a_byte(section)) return true; /* nothing is ever unknown */
    if (byte_fallback && self->byte_level)
        return fail(err, "this release does not implement \"byte_fallback\" with ByteLevel");
    return !unknown || need_token(self, span_of_text(unknown), &section->unknown_id, err) || fail_in(err, "unk_token");
}

static bool import_model(importer *self, const cJSON *model, size_t added_count, qerror *err) {
    if (!cJSON_IsObject(model)) return fail(err, "expected an object");
    return refuse_unknown_options(model, err) &&
           (import_vocabulary(self, json_member(model, "vocab"), added_count, err) || fail_in(err, "vocab")) &&
           import_merges(self, json_member(model, "merges"), err) && import_options(self, model, err);
}

/* A SentencePiece-style tokenizer hands BPE the whole text as one word. If no merge joins a space to the word before
 * it, cutting there changes no id, and lets the word cache work. */
static bool can_cut_before(const importer *self, const char *space_text) {
    if (self->section.unknown_id == NO_TOKEN && lacks_a_byte(&self->section))
        return false; /* two spaces would meet where the word between them is dropped */
    span space = span_of_text(space_text);
    size_t end = 0;
    unicode_next(space, &end);
    uint32_t space_id = find_token(self, space);
    if (end < space.size || space_id == NO_TOKEN || !self->tokens[space_id].in_model) return false;
    for (size_t i = 0; i < self->section.merge_count; i++) {
        span left = span_of_text(self->tokens[self->section.merges[i].left].spelling);
        span right = span_of_text(self->tokens[self->section.merges[i].right].spelling);
        span left_end = span_slice(left, left.size - MIN_OF(left.size, space.size), left.size);
        if (span_starts_with(right, space) && !span_equals(left_end, space)) return false;
    }
    return true;
}

/* Pieces */

/* False if the spelling leaves the byte alphabet. */
static bool decode_byte_level(const importer *self, span spelling, buffer *piece) {
    for (size_t at = 0; at < spelling.size;) {
        int byte = byte_of_character(self, unicode_next(spelling, &at));
        if (byte < 0) return false;
        *buffer_extend(piece, 1) = (char)byte;
    }
    return true;
}

static void decode_characters(const piece_decoding *decoding, const char *spelling, buffer *piece) {
    span text = span_of_text(spelling);
    bool names_byte = text.size == 6 && span_starts_with(text, span_of_text("<0x")) &&
                      strspn(spelling + 3, "0123456789abcdefABCDEF") == 2 && spelling[5] == '>';
    if (decoding->byte_fallback && names_byte)
        *buffer_extend(piece, 1) = (char)strtol(spelling + 3, NULL, 16);
    else if (decoding->from)
        rewrite_replace(piece, text, span_of_text(decoding->from), span_of_text(decoding->to), SIZE_MAX);
    else
        span_append(piece, text);
}

static void import_pieces(importer *self) {
    tokenizer_section *section = &self->section;
    section->token_flags = arena_alloc(&section->pool, self->id_limit, 1);
    for (uint32_t id = 0; id < self->id_limit; id++) {
        const token_entry *token = &self->tokens[id];
        const char *spelling = token->spelling ? token->spelling : "";
        bool decoded = !self->byte_level;
        buffer_truncate(&self->scratch, 0);
        if (!self->byte_level)
            decode_characters(&self->decoding, spelling, &self->scratch);
        else if (token->in_model)
            decoded = decode_byte_level(self, span_of_text(spelling), &self->scratch);
        string_list_add(&section->pieces, decoded ? span_of_buffer(&self->scratch) : span_of_text(spelling));
        if (token->special) section->token_flags[id] |= TOKEN_SPECIAL;
        if (self->ignore_merges && decoded) section->token_flags[id] |= TOKEN_WHOLE_WORD;
    }
}

static bool import_all(importer *self, const cJSON *tokenizer_json, qerror *err) {
    const cJSON *added = json_member(tokenizer_json, "added_tokens");
    if (!import_pipeline(tokenizer_json, &self->section, &self->decoding, err)) return false;
    self->byte_level = self->section.flags & TOKENIZER_BYTE_LEVEL;
    make_byte_alphabet(self);
    /* The model comes first, so that it sees no added token. */
    if (!import_model(self, json_member(tokenizer_json, "model"), (size_t)cJSON_GetArraySize(added), err))
        return fail_in(err, "model");
    if (!import_added_tokens(self, added, err)) return fail_in(err, "added_tokens");
    if (self->decoding.from && can_cut_before(self, self->decoding.from))
        import_word_split(&self->section, self->decoding.from);
    import_pieces(self);
    return true;
}

/* The reader enforces the limits and compiles the regular expressions. */
static bool check_opens(const char *section, size_t size, qerror *err) {
    tokenizer *opened = tokenizer_open(section, size, err);
    bool ok = opened != NULL;
    tokenizer_close(opened);
    return ok;
}

bool tokenizer_import(const cJSON *tokenizer_json, buffer *section, qerror *err) {
    importer self = {0};
    size_t start = section->size;
    bool ok = import_all(&self, tokenizer_json, err);
    if (ok) tokenizer_section_write(&self.section, section);
    ok = ok && check_opens(section->data + start, section->size - start, err);
    if (!ok) buffer_truncate(section, start);
    tokenizer_section_free(&self.section);
    hash_index_free(&self.by_spelling);
    buffer_free(&self.scratch);
    free(self.tokens);
    return ok;
}
