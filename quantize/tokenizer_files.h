/* Finds a checkpoint's tokenizer among the files that can hold one, and compiles it. */
#pragma once

#include "quantize/text_settings.h"

#define TOKENIZER_FILES "tokenizer.json, tokenizer.model or vocab.json"

/* Appends the "tokenizer" section of SPEC.md, or nothing if there is no tokenizer. The settings gain the roles that
 * only the tokenizer could tell. */
bool tokenizer_files_import(text_settings *settings, buffer *section, qerror *err);
