/* Calibration text that the model writes itself, from a fixed seed. Each token needs every layer, so the writer is an
 * 8-bit draft of the model, and several sequences share each read of it. The draft and its cache grow with the layers,
 * so both lie in a mapped file, which the kernel can page out. */
#pragma once

#include "common/output.h"
#include "common/progress.h"
#include "quantize/inventory.h"
#include "runtime/forward.h"
#include "runtime/tokenizer/tokenizer.h"

typedef struct {
    int32_t *ids;
    size_t count;
    uint32_t length;        /* of a sequence; the last may be shorter */
    uint32_t choices;       /* only ids below this are sampled */
    int32_t bos;            /* or -1 */
    const tokenizer *words; /* or NULL; ids that it has no token for are not sampled */
} sample_order;

/* An open one must stay where it is. */
typedef struct {
    sample_order order;
    token_list gaps; /* those ids */
    inventory draft;
    uint8_t *mapping;
    uint64_t mapped_bytes;
    model model;
    forward pass;
} self_sampler;

/* About how much of the file it takes. */
uint64_t self_sampler_disk_bytes(const inventory *stock, sample_order order);

/* `file` ends at `offset`, a multiple of 64, and the draft is added there. Close the sampler either way. */
bool self_sampler_open(self_sampler *self, const checkpoint *source, sample_order order, const output_file *file,
                       uint64_t offset, qerror *err);
void self_sampler_close(self_sampler *self);

/* Writes a round of sequences from the token *done on, and moves that past them. */
bool self_sampler_write(self_sampler *self, uint64_t *done, progress *bar, qerror *err);
