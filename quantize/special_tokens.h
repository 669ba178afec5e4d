/* Gives a draft the added and special tokens that a checkpoint's JSON files name, and gives those files' settings the
 * roles that they leave open. Errors name the folder. */
#pragma once

#include "quantize/text_settings.h"
#include "quantize/tokenizer_draft.h"

/* Whether some file lists added tokens with their ids. */
bool special_tokens_are_listed(const text_settings *settings);

/* For a tokenizer.json, which has its tokens already. */
void special_tokens_name_roles(tokenizer_draft *draft, text_settings *settings);

/* For the other files: also adds the tokens, and puts the BOS and the EOS round a text where that is asked for. */
bool special_tokens_add(tokenizer_draft *draft, text_settings *settings, qerror *err);
