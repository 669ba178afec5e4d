/* Streams tensors from a checkpoint through their methods into a file. Memory depends on one matrix, not the model. */
#pragma once

#include "common/progress.h"
#include "format/writer.h"
#include "quantize/safetensors.h"
#include "quantize/scheme.h"

/* Writes a placed tensor with OpenMP's threads and sets its sqnr_db; the bytes do not depend on their number.
 * Fails on a weight that is not finite. `bar`, which may be NULL, advances by the source's bytes. */
bool stream_tensor(qwriter *writer, const source_tensor *source, method how, qtensor *tensor, progress *bar,
                   qerror *err);

/* About how many chunks stream_tensor() makes of it. */
size_t stream_chunk_count(const qtensor *tensor);

/* Whether two float tensors of one shape hold the same values. */
bool stream_compare(const source_tensor *a, const source_tensor *b, bool *equal, qerror *err);
