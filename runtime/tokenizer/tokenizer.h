/* Text to token ids and back, from the "tokenizer" section of SPEC.md. docs/text.md says whose ids these equal. */
#pragma once

#include "common/buffer.h"

#include <stdint.h>

/* A growing list of ids. A zeroed list is empty. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} token_list;

void token_list_append(token_list *list, int32_t id);
void token_list_extend(token_list *list, const int32_t *ids, size_t count);
void token_list_free(token_list *list);

typedef struct tokenizer tokenizer;

/* Validates the whole section, and keeps no reference to it. */
tokenizer *tokenizer_open(const void *section, size_t size, qerror *err);
void tokenizer_close(tokenizer *self);

/* The highest id plus one. */
uint32_t tokenizer_size(const tokenizer *self);

/* Appends the ids below both that size and `limit` that have no token. */
void tokenizer_list_gaps(const tokenizer *self, uint32_t limit, token_list *gaps);

/* Divides a rendered chat into parts that are encoded alone. No escaped message holds it. */
#define TOKENIZER_CUT "\ufdd1\ufdd0"

typedef enum {
    ENCODE_TEXT, /* plain text, between the BOS and EOS that the tokenizer asks for */
    ENCODE_CHAT, /* a rendered chat: nothing is added, and what tokenizer_escape() marked stays text */
} encode_mode;

/* Appends the ids of `text`, which may hold NULs. Invalid UTF-8 is encoded as its bytes. On failure `out` is as it was.
 * A tokenizer serves one such call at a time. */
bool tokenizer_encode(tokenizer *self, const char *text, size_t size, encode_mode mode, token_list *out, qerror *err);

/* Appends a user's chat message in a form that passes through a template as ordinary text and that ENCODE_CHAT encodes
 * like the original, except that a special token's spelling in it stays text. Valid UTF-8 stays valid. */
void tokenizer_escape(const tokenizer *self, const char *text, size_t size, buffer *out);

/* The bytes that `id` decodes to, which may end inside a character and are not followed by a NUL. They live as long as
 * the tokenizer. Empty for any id that has no token. */
const char *tokenizer_piece(const tokenizer *self, int32_t id, size_t *size);

bool tokenizer_is_special(const tokenizer *self, int32_t id);

/* The token that decodes to exactly `text`, added tokens first; or -1. */
int32_t tokenizer_find(const tokenizer *self, const char *text);

/* The token that ENCODE_TEXT puts first, or -1. */
int32_t tokenizer_bos(const tokenizer *self);

/* True if decoding drops one space from the start of a whole text, as SentencePiece does. */
bool tokenizer_strips_leading_space(const tokenizer *self);
