/* The decoder as a section of the file. */
#pragma once

#include "format/decoder.h"
#include "format/qfile.h"

/* Reads the section, and checks every tensor that it names against the shape. *used_tensors counts the file's tensors
 * up to the last of those. Free the decoder either way. */
bool decoder_from_json(decoder *model, const cJSON *section, const qfile *file, size_t *used_tensors, qerror *err);

cJSON *decoder_to_json(const decoder *model);
