/* Writes a .qm file as a Hugging Face folder (docs/export.md). `folder` must be new or empty, and a failure leaves it
 * so.
 */
#pragma once

#include "format/export/plan.h"

#define EXPORT_SHARD_BYTES 5000000000ULL

/* Appends to an empty buffer the start of a safetensors file of these tensors, in this order and with their own types.
 * Returns the bytes of the data that must follow. */
uint64_t export_safetensors_header(const qtensor *tensors, size_t count, buffer *header);

/* The same codes in the target's format; if that is NULL, the decoded weights in float32, under the source's names and
 * shapes. For a target, it appends lines for the user to `notes`. */
bool export_as(const qfile *file, const export_target *target, const char *folder, uint64_t shard_bytes, buffer *notes,
               qerror *err);
