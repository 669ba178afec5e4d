#include "quantize/tokenizer_draft.h"

#include "common/json.h"
#include "runtime/tokenizer/rewrite.h"
#include "runtime/tokenizer/tokenizer.h"
#include "runtime/tokenizer/unicode.h"

#include <stdio.h>
#include <stdlib.h>

enum { FIRST_CAPACITY = 1024, MAX_DERIVED_BYTES = 2 * TOKENIZER_MAX_SPELLING };

/* Tokens */

static void index_token(tokenizer_draft *self, uint32_t id) {
    hash_index *index = &self->by_spelling;
    hash_index_add(index, hash_index_key(index, span_of_text(self->tokens[id].spelling)), id);
}

static void make_room(tokenizer_draft *self, size_t ids) {
    size_t old = self->token_capacity;
    if (ids <= old) return;
    self->tokens = must_reserve(self->tokens, &self->token_capacity, ids, sizeof *self->tokens);
    memset(self->tokens + old, 0, (self->token_capacity - old) * sizeof *self->tokens);
    hash_index_free(&self->by_spelling);
    hash_index_init(&self->by_spelling, self->token_capacity);
    for (uint32_t id = 0; id < self->id_limit; id++)
        if (self->tokens[id].spelling) index_token(self, id);
}

void draft_start(tokenizer_draft *self) {
    *self = (tokenizer_draft){.section.unknown_id = NO_TOKEN, .bos_id = NO_TOKEN, .eos_id = NO_TOKEN};
    tokenizer_section *section = &self->section;
    section->steps = arena_alloc(&section->pool, TOKENIZER_MAX_STEPS, sizeof *section->steps);
    section->prefix_ids = arena_alloc(&section->pool, TOKENIZER_MAX_FRAME_TOKENS, sizeof *section->prefix_ids);
    section->suffix_ids = arena_alloc(&section->pool, TOKENIZER_MAX_FRAME_TOKENS, sizeof *section->suffix_ids);
    make_room(self, FIRST_CAPACITY);
}

void draft_free(tokenizer_draft *self) {
    free(self->section.added);
    free(self->section.merges);
    tokenizer_section_free(&self->section);
    hash_index_free(&self->by_spelling);
    buffer_free(&self->scratch);
    free(self->tokens);
}

uint32_t draft_find(const tokenizer_draft *self, span spelling) {
    const hash_index *index = &self->by_spelling;
    for (uint32_t id = hash_index_first(index, hash_index_key(index, spelling)); id != NO_ROW;
         id = hash_index_next(index, id))
        if (span_equals(span_of_text(self->tokens[id].spelling), spelling)) return id;
    return NO_TOKEN;
}

bool draft_need(const tokenizer_draft *self, span spelling, uint32_t *id, qerror *err) {
    *id = draft_find(self, spelling);
    return *id != NO_TOKEN || fail(err, "\"%.*s\" is not in the vocabulary", (int)spelling.size, spelling.data);
}

bool draft_add_token(tokenizer_draft *self, span spelling, uint32_t id, bool in_model, qerror *err) {
    const char *copy = arena_format(&self->section.pool, "%.*s", (int)spelling.size, spelling.data);
    if (id >= TOKENIZER_MAX_TOKENS)
        return fail(err, "the id of \"%.64s\" must be below %d", copy, TOKENIZER_MAX_TOKENS);
    if (draft_find(self, spelling) != NO_TOKEN) return fail(err, "\"%.64s\" occurs twice", copy);
    make_room(self, (size_t)id + 1);
    if (self->tokens[id].spelling)
        return fail(err, "\"%.64s\" and \"%.64s\" both have id %u", self->tokens[id].spelling, copy, id);
    self->tokens[id] = (draft_token){copy, .in_model = in_model};
    self->id_limit = MAX_OF(self->id_limit, id + 1);
    index_token(self, id);
    return true;
}

bool draft_add_vocabulary(tokenizer_draft *self, const cJSON *vocabulary, qerror *err) {
    if (!cJSON_IsObject(vocabulary) || !vocabulary->child) return fail(err, "expected an object of tokens and ids");
    const cJSON *token;
    cJSON_ArrayForEach(token, vocabulary) {
        if (!json_is_count(token, TOKENIZER_MAX_TOKENS - 1))
            return fail(err, "the id of \"%s\" must be a whole number below %d", token->string, TOKENIZER_MAX_TOKENS);
        if (!draft_add_token(self, span_of_text(token->string), (uint32_t)token->valuedouble, true, err)) return false;
    }
    return true;
}

void draft_mark_added(tokenizer_draft *self, uint32_t id, uint32_t flags, bool special) {
    tokenizer_section *section = &self->section;
    draft_token *token = &self->tokens[id];
    if (!token->added) {
        token->added = (uint32_t)++section->added_count;
        section->added = must_reserve(section->added, &self->added_capacity, section->added_count, sizeof(added_row));
        section->added[token->added - 1] =
            (added_row){id, .spelling = string_list_add(&section->texts, span_of_text(token->spelling))};
    }
    section->added[token->added - 1].flags = flags;
    token->special = special;
}

bool draft_read_added_flags(const cJSON *entry, uint32_t *flags, bool *special, qerror *err) {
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
    return json_get_bool(entry, "special", special, err);
}

/* Merges */

static bool append_merge(tokenizer_draft *self, merge_row merge, qerror *err) {
    tokenizer_section *section = &self->section;
    if (section->merge_count == TOKENIZER_MAX_MERGES) return fail(err, "more than %d merges", TOKENIZER_MAX_MERGES);
    section->merges = must_reserve(section->merges, &self->merge_capacity, section->merge_count + 1, sizeof merge);
    section->merges[section->merge_count++] = merge;
    return true;
}

bool draft_add_merge(tokenizer_draft *self, span left, span right, qerror *err) {
    merge_row merge = {.rank = (uint32_t)self->section.merge_count};
    buffer_truncate(&self->scratch, 0);
    span_append(&self->scratch, left);
    span_append(&self->scratch, right);
    return draft_need(self, left, &merge.left, err) && draft_need(self, right, &merge.right, err) &&
           draft_need(self, span_of_buffer(&self->scratch), &merge.result, err) && append_merge(self, merge, err);
}

bool draft_add_merge_line(tokenizer_draft *self, span line, qerror *err) {
    if (span_starts_with(line, span_of_text("#version"))) return true;
    span space = span_of_text(" ");
    size_t middle = span_find(line, 0, space);
    if (middle == line.size || span_find(line, middle + 1, space) < line.size) return fail(err, "expected two tokens");
    return draft_add_merge(self, span_slice(line, 0, middle), span_slice(line, middle + 1, line.size), err);
}

static uint32_t find_in_model(const tokenizer_draft *self, span spelling) {
    uint32_t id = draft_find(self, spelling);
    return id != NO_TOKEN && self->tokens[id].in_model ? id : NO_TOKEN;
}

/* One merge for each way to cut the token into two others. */
static bool derive_merges_of(tokenizer_draft *self, uint32_t id, uint32_t rank, qerror *err) {
    span whole = span_of_text(self->tokens[id].spelling);
    if (whole.size > MAX_DERIVED_BYTES) return fail(err, "token %u has more than %d bytes", id, MAX_DERIVED_BYTES);
    size_t cut = 0;
    for (unicode_next(whole, &cut); cut < whole.size; unicode_next(whole, &cut)) {
        uint32_t left = find_in_model(self, span_slice(whole, 0, cut));
        uint32_t right = left == NO_TOKEN ? NO_TOKEN : find_in_model(self, span_slice(whole, cut, whole.size));
        if (right != NO_TOKEN && !append_merge(self, (merge_row){left, right, id, rank}, err)) return false;
    }
    return true;
}

static int compare_scores(const void *first, const void *second) {
    const scored_token *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

bool draft_derive_merges(tokenizer_draft *self, scored_token *tokens, size_t count, qerror *err) {
    if (count) qsort(tokens, count, sizeof *tokens, compare_scores);
    uint32_t rank = 0;
    for (size_t i = 0; i < count; i++) {
        rank += i > 0 && tokens[i].score != tokens[i - 1].score;
        if (!derive_merges_of(self, tokens[i].id, rank, err)) return false;
    }
    return true;
}

/* The alphabet */

/* At byte level, printable Latin-1 bytes stand for themselves. The three runs of others take the code points from 256
 * up. */
static const struct {
    int32_t byte, code, count;
} moved_bytes[] = {{0x00, 0x100, 33}, {0x7f, 0x121, 34}, {0xad, 0x143, 1}};

static int32_t character_of_byte(int32_t byte) {
    for (size_t i = 0; i < COUNT_OF(moved_bytes); i++) {
        int32_t offset = byte - moved_bytes[i].byte;
        if (offset >= 0 && offset < moved_bytes[i].count) return moved_bytes[i].code + offset;
    }
    return byte;
}

/* -1 outside the alphabet. */
static int32_t byte_of_character(int32_t code) {
    for (size_t i = 0; i < COUNT_OF(moved_bytes); i++) {
        int32_t offset = code - moved_bytes[i].code;
        if (offset >= 0 && offset < moved_bytes[i].count) return moved_bytes[i].byte + offset;
    }
    return code >= 0 && code < BYTE_VALUES && character_of_byte(code) == code ? code : -1;
}

void draft_spell_bytes(span bytes, buffer *spelling) {
    for (size_t i = 0; i < bytes.size; i++) {
        int32_t code = character_of_byte((uint8_t)bytes.data[i]);
        if (code >= 0x80) *buffer_extend(spelling, 1) = (char)(0xc0 | code >> 6);
        *buffer_extend(spelling, 1) = (char)(code >= 0x80 ? 0x80 | (code & 0x3f) : code);
    }
}

static bool is_byte_level(const tokenizer_draft *self) {
    return self->section.flags & TOKENIZER_BYTE_LEVEL;
}

static int compare_characters(const void *a, const void *b) {
    return (int)((const character_row *)a)->code - (int)((const character_row *)b)->code;
}

void draft_find_alphabet(tokenizer_draft *self, bool byte_fallback) {
    tokenizer_section *section = &self->section;
    for (unsigned byte = 0; byte < BYTE_VALUES; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        section->byte_ids[byte] = byte_fallback ? draft_find(self, span_of_text(name)) : NO_TOKEN;
    }
    section->characters = arena_alloc(&section->pool, self->id_limit, sizeof(character_row));
    for (uint32_t id = 0; id < self->id_limit; id++) {
        if (!self->tokens[id].in_model || !*self->tokens[id].spelling) continue;
        span spelling = span_of_text(self->tokens[id].spelling);
        size_t end = 0;
        int32_t code = unicode_next(spelling, &end);
        if (end < spelling.size) continue;
        if (!is_byte_level(self))
            section->characters[section->character_count++] = (character_row){(uint32_t)code, id};
        else if (byte_of_character(code) >= 0)
            section->byte_ids[byte_of_character(code)] = id;
    }
    qsort(section->characters, section->character_count, sizeof(character_row), compare_characters);
}

bool draft_lacks_a_byte(const tokenizer_draft *self) {
    for (size_t byte = 0; byte < BYTE_VALUES; byte++)
        if (self->section.byte_ids[byte] == NO_TOKEN) return true;
    return false;
}

/* The section */

/* A SentencePiece-style tokenizer hands BPE the whole text as one word. If no merge joins a space to the word before
 * it, cutting there changes no id, and lets the word cache work. */
static bool can_cut_before(const tokenizer_draft *self, const char *space_text) {
    if (self->section.unknown_id == NO_TOKEN && draft_lacks_a_byte(self))
        return false; /* two spaces would meet where the word between them is dropped */
    span space = span_of_text(space_text);
    size_t end = 0;
    unicode_next(space, &end);
    uint32_t space_id = draft_find(self, space);
    if (end < space.size || space_id == NO_TOKEN || !self->tokens[space_id].in_model) return false;
    for (size_t i = 0; i < self->section.merge_count; i++) {
        span left = span_of_text(self->tokens[self->section.merges[i].left].spelling);
        span right = span_of_text(self->tokens[self->section.merges[i].right].spelling);
        span left_end = span_slice(left, left.size - MIN_OF(left.size, space.size), left.size);
        if (span_starts_with(right, space) && !span_equals(left_end, space)) return false;
    }
    return true;
}

/* False if the spelling leaves the byte alphabet. */
static bool decode_byte_level(span spelling, buffer *piece) {
    for (size_t at = 0; at < spelling.size;) {
        int32_t byte = byte_of_character(unicode_next(spelling, &at));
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

static void add_pieces(tokenizer_draft *self) {
    tokenizer_section *section = &self->section;
    section->token_flags = arena_alloc(&section->pool, self->id_limit, 1);
    for (uint32_t id = 0; id < self->id_limit; id++) {
        const draft_token *token = &self->tokens[id];
        const char *spelling = token->spelling ? token->spelling : "";
        bool decoded = !is_byte_level(self);
        buffer_truncate(&self->scratch, 0);
        if (!is_byte_level(self))
            decode_characters(&self->decoding, spelling, &self->scratch);
        else if (token->in_model)
            decoded = decode_byte_level(span_of_text(spelling), &self->scratch);
        string_list_add(&section->pieces, decoded ? span_of_buffer(&self->scratch) : span_of_text(spelling));
        if (token->special) section->token_flags[id] |= TOKEN_SPECIAL;
        if (self->ignore_merges && decoded) section->token_flags[id] |= TOKEN_WHOLE_WORD;
    }
}

/* The reader enforces the limits and compiles the regular expressions. */
static bool check_opens(const char *section, size_t size, qerror *err) {
    tokenizer *opened = tokenizer_open(section, size, err);
    bool ok = opened != NULL;
    tokenizer_close(opened);
    return ok;
}

bool draft_finish(tokenizer_draft *self, buffer *section, qerror *err) {
    if (self->decoding.from && can_cut_before(self, self->decoding.from))
        import_word_split(&self->section, self->decoding.from);
    add_pieces(self);
    size_t start = section->size;
    tokenizer_section_write(&self->section, section);
    if (check_opens(section->data + start, section->size - start, err)) return true;
    buffer_truncate(section, start);
    return false;
}
