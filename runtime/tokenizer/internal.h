/* What tokenizer.c builds and encode.c works with. */
#pragma once

#include "runtime/tokenizer/bpe.h"
#include "runtime/tokenizer/spellings.h"
#include "runtime/tokenizer/splitter.h"

struct tokenizer {
    tokenizer_section section;
    bpe *model;
    splitter *splitters[TOKENIZER_MAX_STEPS];   /* by step; NULL for those that do not split */
    spelling_set raw_tokens, normalized_tokens; /* the added tokens that are found before and after normalizing */
    spelling_set special_spellings;             /* what tokenizer_escape() marks */
    bool has_normalized_special;
};
