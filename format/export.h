/* Writes a .qm file's decoded weights as a Hugging Face folder, in float32 and under the source's names and shapes. */
#pragma once

#include "format/qfile.h"

#define EXPORT_SHARD_BYTES 5000000000ULL

/* Appends to an empty buffer the start of a safetensors file of these tensors, in which floats are F32. Returns the
 * bytes of the data that must follow. */
uint64_t export_safetensors_header(const qtensor *tensors, size_t count, buffer *header);

/* `folder` must be new or empty. A failure leaves it so. */
bool export_floats(const qfile *file, const char *folder, uint64_t shard_bytes, qerror *err);
