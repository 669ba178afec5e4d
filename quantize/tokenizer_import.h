/* Reads each kind of tokenizer file into a new draft. Whatever we do not implement is refused by name. */
#pragma once

#include "quantize/tokenizer_draft.h"

bool import_tokenizer_json(tokenizer_draft *draft, const cJSON *tokenizer_json, qerror *err);

/* The two kinds of tokenizer.model. A false `allows_prefix` turns off the space that the file may put before a text. */
bool import_sentencepiece(tokenizer_draft *draft, span bytes, bool allows_prefix, qerror *err);
bool import_tiktoken(tokenizer_draft *draft, span text, qerror *err);

/* A tiktoken file holds no special tokens. These are Llama 3's, which follow the last id. */
bool import_llama3_special_tokens(tokenizer_draft *draft, qerror *err);

/* The merges.txt that goes with a vocab.json. */
bool import_merges_text(tokenizer_draft *draft, span text, qerror *err);
