/* Streams tensors from a checkpoint through their methods to their offsets. Memory depends on one matrix, not the
 * model. OpenMP's threads share the work, and the bytes do not depend on their number. */
#pragma once

#include "common/progress.h"
#include "format/writer.h"
#include "quantize/feedback.h"
#include "quantize/inventory.h"
#include "quantize/method.h"

/* Where the bytes go: to a writer, or else to memory. */
typedef struct {
    qwriter *writer;
    uint8_t *memory;
    progress *bar; /* or NULL; it advances by the source's bytes */
} destination;

/* What calibration changes in a tensor. Each part may be NULL. */
typedef struct {
    const float *column_factors; /* if the layout has column scales, those undo them */
    const float *row_divisors;   /* a vector's elements are its rows, and it is then stored as F32 */
    bool implies_one;            /* what the vector stands for is 1 more than it holds */
    const clip_metric *clipping;
    const feedback *feedback; /* for GPTQ */
} adjustment;

/* Writes a placed item and sets its sqnr_db. Fails on a weight that is not finite. */
bool stream_item(const destination *to, inventory *stock, size_t index, qerror *err);

/* Writes one matrix of an item, or all of a plain one. Errors are added up as they would be in the source's weights. */
bool stream_slice(const destination *to, const inventory *stock, size_t index, uint32_t slice, const adjustment *change,
                  error_sums *errors, qerror *err);
double sqnr_in_db(error_sums errors);

/* About how many chunks stream_item() makes of it, apart from those that it must cut at 1 MiB. */
size_t stream_chunk_count(const qtensor *tensor);

/* Whether two float tensors of one shape hold the same values. */
bool stream_compare(const source_tensor *a, const source_tensor *b, bool *equal, qerror *err);
