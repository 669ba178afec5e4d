/* A tokenizer on its way from any kind of file into the "tokenizer" section of SPEC.md. An importer gives it a
 * pipeline, the model's tokens and merges, its alphabet, and then the added tokens. */
#pragma once

#include "quantize/tokenizer_import_pipeline.h"
#include "runtime/tokenizer/hash_index.h"

typedef struct {
    const char *spelling; /* NULL for an id with no token */
    bool in_model;        /* words may start from it, and merges may make it */
    bool special;
    uint32_t added; /* its row among the added tokens plus one, or 0 */
} draft_token;

typedef struct {
    tokenizer_section section;
    piece_decoding decoding;
    bool ignore_merges;
    uint32_t bos_id, eos_id; /* what the tokenizer's own file takes them to be, or NO_TOKEN */
    bool adds_bos;           /* whether, by that file, a text starts with the BOS */
    draft_token *tokens;     /* by id */
    uint32_t id_limit;
    size_t token_capacity, added_capacity, merge_capacity;
    hash_index by_spelling;
    buffer scratch;
} tokenizer_draft;

void draft_start(tokenizer_draft *self);
void draft_free(tokenizer_draft *self);

/* The id, or NO_TOKEN. draft_need() fails instead. */
uint32_t draft_find(const tokenizer_draft *self, span spelling);
bool draft_need(const tokenizer_draft *self, span spelling, uint32_t *id, qerror *err);

/* Copies the spelling, which is UTF-8 without NULs. Fails if it or the id is taken. */
bool draft_add_token(tokenizer_draft *self, span spelling, uint32_t id, bool in_model, qerror *err);

/* An object of spellings and ids. */
bool draft_add_vocabulary(tokenizer_draft *self, const cJSON *vocabulary, qerror *err);

/* Appends the spelling that a byte-level vocabulary has for some bytes. */
void draft_spell_bytes(span bytes, buffer *spelling);

/* Merges that are listed rank in the order of these calls. A line is "left right", or a "#version" line. */
bool draft_add_merge(tokenizer_draft *self, span left, span right, qerror *err);
bool draft_add_merge_line(tokenizer_draft *self, span line, qerror *err);

typedef struct {
    uint32_t id;
    double score;
} scored_token;

/* For a model that lists no merges, and joins the neighbours that make the token of the highest score. Sorts `tokens`,
 * whose scores are not NaN. */
bool draft_derive_merges(tokenizer_draft *self, scored_token *tokens, size_t count, qerror *err);

/* Finds the tokens that words start from: those of one character and, if asked, the fallback bytes. */
void draft_find_alphabet(tokenizer_draft *self, bool byte_fallback);
bool draft_lacks_a_byte(const tokenizer_draft *self);

/* Has a token cut out of the text before the model sees it. A second call for it replaces the first. */
void draft_mark_added(tokenizer_draft *self, uint32_t id, uint32_t flags, bool special);

/* The ADDED_ flags of an object in the form that the tokenizers library saves. */
bool draft_read_added_flags(const cJSON *entry, uint32_t *flags, bool *special, qerror *err);

/* Appends the section, which tokenizer_open() is then known to accept. Equal input gives equal bytes. */
bool draft_finish(tokenizer_draft *self, buffer *section, qerror *err);
