/* The sections that come from a checkpoint's small files: the files themselves, and for a model that qrun can run, its
 * tokenizer, chat template and generation defaults in canonical form. */
#pragma once

#include "format/writer.h"
#include "quantize/checkpoint.h"
#include "quantize/inventory.h"

/* `limitation` gets one line if the packed model will lack something that a user expects, and stays empty otherwise. */
bool metadata_add(qwriter *writer, checkpoint *source, const inventory *stock, buffer *limitation, qerror *err);
