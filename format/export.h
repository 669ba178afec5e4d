/* Writes a .qm file's decoded weights as a Hugging Face folder, in float32 and under the source's names and shapes. */
#pragma once

#include "format/qfile.h"

#define EXPORT_SHARD_BYTES 5000000000ULL

/* `folder` must be new or empty. A failure leaves it so. */
bool export_floats(const qfile *file, const char *folder, uint64_t shard_bytes, qerror *err);
