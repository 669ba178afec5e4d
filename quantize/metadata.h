/* The sections that come from a checkpoint's small files: the files themselves, and for a model that qrun can run, its
 * tokenizer, chat template and generation defaults in canonical form. */
#pragma once

#include "format/writer.h"
#include "quantize/checkpoint.h"
#include "quantize/inventory.h"
#include "runtime/tokenizer/tokenizer.h"

/* What turns text into this model's tokens. Either may be NULL. */
typedef struct {
    tokenizer *tokenizer;
    cJSON *chat_section;
} text_tools;

/* `limitation` gets one line if the packed model will lack something that a user expects, or if a chat format was
 * chosen for it, and stays empty otherwise. Free the tools either way. */
bool metadata_add(qwriter *writer, checkpoint *source, const inventory *stock, text_tools *tools, buffer *limitation,
                  qerror *err);
void text_tools_free(text_tools *tools);
