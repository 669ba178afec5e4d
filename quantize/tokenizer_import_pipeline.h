/* The parts of tokenizer.json that stand around its model: normalizer, pre-tokenizer, post-processor and decoder. */
#pragma once

#include "runtime/tokenizer/section.h"

#include <cjson/cJSON.h>

/* How a token's spelling becomes its piece where the tokenizer is not byte-level. The texts borrow from the JSON. */
typedef struct {
    const char *from, *to; /* a replacement, unless NULL */
    bool byte_fallback;    /* <0xHH> stands for that byte */
} piece_decoding;

/* Fills the section's steps, leading and trailing tokens, and the flags that they imply. */
bool import_pipeline(const cJSON *tokenizer_json, tokenizer_section *section, piece_decoding *decoding, qerror *err);

/* Adds a last step that cuts before each run of the character `space`, if there is room for one. */
void import_word_split(tokenizer_section *section, const char *space);
