/* Packs a checkpoint: first a plan from its headers and small files, then one pass over the weights. */
#pragma once

#include "format/writer.h"
#include "quantize/inventory.h"
#include "quantize/rules.h"

typedef struct {
    checkpoint source;
    inventory stock;
    qwriter writer;
    buffer limitation; /* see metadata_add() */
    uint64_t file_bytes;
} packer;

/* Reads no weight. `fallback` is as for plan_schemes(). Free the packer either way. */
bool pack_plan(packer *job, const char *location, const rule_set *rules, const scheme *fallback, qerror *err);

/* One of these two follows, and sets file_bytes. Writing replaces an earlier .qm file, and no other kind of file. */
bool pack_estimate(packer *job, qerror *err);
bool pack_write(packer *job, const char *path, bool show_progress, qerror *err);

void pack_free(packer *job);
