/* Byte-pair encoding of single words, in O(n log n), with a cache of the short ones. */
#pragma once

#include "runtime/tokenizer/section.h"
#include "runtime/tokenizer/tokenizer.h"

typedef struct bpe bpe;

/* Borrows `section`, which has been validated. */
bpe *bpe_open(const tokenizer_section *section);
void bpe_close(bpe *model);

/* Appends the ids of a word of at least one byte and less than 4 GiB. */
void bpe_encode(bpe *model, span word, token_list *out);
