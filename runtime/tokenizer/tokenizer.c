#include "runtime/tokenizer/tokenizer.h"

#include "runtime/tokenizer/internal.h"
#include "runtime/tokenizer/marks.h"
#include "runtime/tokenizer/rewrite.h"

#include <stdlib.h>

static bool open_splitters(tokenizer *self, qerror *err) {
    for (size_t i = 0; i < self->section.step_count; i++) {
        const step_row *step = &self->section.steps[i];
        if (step->kind != STEP_SPLIT) continue;
        span pattern = string_list_get(&self->section.texts, step->text);
        self->splitters[i] = splitter_open(pattern, step->mode, step->invert, err);
        if (!self->splitters[i]) return false;
    }
    return true;
}

static bool add_normalized_spelling(const tokenizer_section *section, const added_row *token, bool continues,
                                    spelling_set *set, qerror *err) {
    span text = string_list_get(&section->texts, token->spelling);
    growth_budget growth = {TOKENIZER_MAX_SPELLING - text.size};
    buffer normalized = {0};
    bool ok = rewrite_normalize(section, text, continues, &normalized, &growth, err);
    if (ok) spelling_set_add(set, span_of_buffer(&normalized), token);
    buffer_free(&normalized);
    return ok || fail(err, "added token %u has more than %d bytes once normalized", token->id, TOKENIZER_MAX_SPELLING);
}

static bool index_added_token(tokenizer *self, const added_row *token, qerror *err) {
    const tokenizer_section *section = &self->section;
    span text = string_list_get(&section->texts, token->spelling);
    bool special = section->token_flags[token->id] & TOKEN_SPECIAL;
    if (special) spelling_set_add(&self->special_spellings, text, token);
    if (!(token->flags & ADDED_NORMALIZED)) {
        spelling_set_add(&self->raw_tokens, text, token);
        return true;
    }
    self->has_normalized_special |= special;
    if (token->flags & ADDED_NORMAL_FORM) {
        spelling_set_add(&self->normalized_tokens, text, token);
        return true;
    }
    return add_normalized_spelling(section, token, false, &self->normalized_tokens, err) &&
           (!special || add_normalized_spelling(section, token, true, &self->special_spellings, err));
}

static bool index_added_tokens(tokenizer *self, qerror *err) {
    for (size_t i = 0; i < self->section.added_count; i++)
        if (!index_added_token(self, &self->section.added[i], err)) return false;
    spelling_set_sort(&self->raw_tokens);
    spelling_set_sort(&self->normalized_tokens);
    spelling_set_sort(&self->special_spellings);
    return true;
}

tokenizer *tokenizer_open(const void *section, size_t size, qerror *err) {
    tokenizer *self = must_alloc(1, sizeof *self);
    bool valid = tokenizer_section_read(&self->section, section, size, err) || fail_in(err, "invalid tokenizer");
    if (!valid || !open_splitters(self, err) || !index_added_tokens(self, err)) {
        tokenizer_close(self);
        return NULL;
    }
    self->model = bpe_open(&self->section);
    return self;
}

void tokenizer_close(tokenizer *self) {
    if (!self) return;
    for (size_t i = 0; i < COUNT_OF(self->splitters); i++)
        splitter_close(self->splitters[i]);
    spelling_set_free(&self->raw_tokens);
    spelling_set_free(&self->normalized_tokens);
    spelling_set_free(&self->special_spellings);
    bpe_close(self->model);
    tokenizer_section_free(&self->section);
    free(self);
}

uint32_t tokenizer_size(const tokenizer *self) {
    return (uint32_t)self->section.pieces.count;
}

static bool has_id(const tokenizer *self, int32_t id) {
    return id >= 0 && (uint32_t)id < tokenizer_size(self);
}

const char *tokenizer_piece(const tokenizer *self, int32_t id, size_t *size) {
    span piece = has_id(self, id) ? string_list_get(&self->section.pieces, (size_t)id) : span_of_text("");
    *size = piece.size;
    return piece.data;
}

bool tokenizer_is_special(const tokenizer *self, int32_t id) {
    return has_id(self, id) && self->section.token_flags[id] & TOKEN_SPECIAL;
}

void tokenizer_list_gaps(const tokenizer *self, uint32_t limit, token_list *gaps) {
    for (uint32_t id = 0; id < MIN_OF(limit, tokenizer_size(self)); id++)
        if (string_list_get(&self->section.pieces, id).size == 0) token_list_append(gaps, (int32_t)id);
}

int32_t tokenizer_find(const tokenizer *self, const char *text) {
    const tokenizer_section *section = &self->section;
    span wanted = span_of_text(text);
    if (wanted.size == 0) return -1;
    for (size_t i = 0; i < section->added_count; i++) {
        uint32_t id = section->added[i].id;
        if (span_equals(string_list_get(&section->pieces, id), wanted)) return (int32_t)id;
    }
    /* A character's own token goes before the fallback byte that decodes alike. */
    uint32_t byte_id = wanted.size == 1 ? section->byte_ids[(uint8_t)text[0]] : NO_TOKEN;
    for (uint32_t id = 0; id < section->pieces.count; id++)
        if (id != byte_id && span_equals(string_list_get(&section->pieces, id), wanted)) return (int32_t)id;
    bool found = byte_id != NO_TOKEN && span_equals(string_list_get(&section->pieces, byte_id), wanted);
    return found ? (int32_t)byte_id : -1;
}

int32_t tokenizer_bos(const tokenizer *self) {
    return self->section.prefix_count ? (int32_t)self->section.prefix_ids[0] : -1;
}

bool tokenizer_strips_leading_space(const tokenizer *self) {
    return self->section.flags & TOKENIZER_STRIP_SPACE;
}

/* On failure it gives `text`, so that encoding meets the failure again and reports it. */
static span normalize_message(const tokenizer *self, span text, buffer *out) {
    growth_budget growth = growth_budget_for(text);
    qerror ignored;
    buffer_truncate(out, 0);
    return rewrite_normalize(&self->section, text, true, out, &growth, &ignored) ? span_of_buffer(out) : text;
}

/* Normalizing can make a spelling that the text does not show, as NFC makes K of the Kelvin sign. This looks for one
 * as the encoder would meet it: in the text from each visible spelling to the next. */
static bool hides_special(const tokenizer *self, span text, buffer *scratch) {
    const spelling_set *specials = &self->special_spellings;
    for (size_t start = 0, from = 0;; from = start + 1) {
        size_t end = from;
        if (!spelling_set_find(specials, text, &end)) end = text.size;
        size_t past_mark = from - start;
        if (spelling_set_find(specials, normalize_message(self, span_slice(text, start, end), scratch), &past_mark))
            return true;
        if (end == text.size) return false;
        start = end;
    }
}

void tokenizer_escape(const tokenizer *self, const char *text, size_t size, buffer *out) {
    span message = {size ? text : "", size};
    buffer scratch = {0};
    if (self->has_normalized_special && hides_special(self, message, &scratch))
        message = normalize_message(self, message, &scratch); /* which shows the spelling, and encodes alike */
    buffer_extend(out, 0);                                    /* an empty message is a string too */
    marks_write(out, message, &self->special_spellings);
    buffer_free(&scratch);
}
