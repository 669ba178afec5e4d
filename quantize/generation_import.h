/* Builds the "generation" section of SPEC.md: what ends a text, and the model's sampling defaults. */
#pragma once

#include "quantize/text_settings.h"
#include "runtime/tokenizer/tokenizer.h"

/* `chat_stops` is a list of spellings that end an answer. Without a tokenizer, both it and `encoder` are NULL. */
cJSON *generation_import(const text_settings *settings, const tokenizer *encoder, const cJSON *chat_stops, qerror *err);
