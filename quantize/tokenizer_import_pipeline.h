/* What stands around a tokenizer's model: normalizer, pre-tokenizer, post-processor and decoder. tokenizer.json spells
 * them out, and the other files imply them. */
#pragma once

#include "runtime/tokenizer/section.h"

#include <cjson/cJSON.h>

#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* Later tokenizers share one pattern, but for the `digits` that make a word. */
#define GPT4_PATTERN(digits) \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* How a token's spelling becomes its piece where the tokenizer is not byte-level. */
typedef struct {
    const char *from, *to; /* a replacement, unless NULL */
    bool byte_fallback;    /* <0xHH> stands for that byte */
} piece_decoding;

/* Fills the section's steps, leading and trailing tokens, and the flags that they imply. */
bool import_pipeline(const cJSON *tokenizer_json, tokenizer_section *section, piece_decoding *decoding, qerror *err);

/* The steps of a byte-level tokenizer whose words are the matches of `regex`, in Oniguruma's notation. */
bool import_byte_level_pipeline(tokenizer_section *section, bool nfc, bool prefix_space, const char *regex,
                                qerror *err);

bool import_sentencepiece_pipeline(tokenizer_section *section, piece_decoding *decoding, bool dummy_prefix,
                                   qerror *err);

/* Adds a last step that cuts before each run of the character `space`, if there is room for one. */
void import_word_split(tokenizer_section *section, const char *space);
