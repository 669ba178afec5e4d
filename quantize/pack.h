/* Packs a checkpoint: first a plan from its headers and small files, then one pass over the weights. */
#pragma once

#include "format/writer.h"
#include "quantize/inventory.h"
#include "quantize/metadata.h"
#include "quantize/rules.h"

enum { DEFAULT_CALIBRATION_TOKENS = 8192, MAX_CALIBRATION_TOKENS = 1 << 24 };

/* Each path may be NULL. AWQ takes the activations, else the text, else text that the model samples itself. */
typedef struct {
    const char *calibration_text, *activations, *save_activations, *evaluation_text;
    size_t calibration_tokens, evaluation_chunks; /* the most of each */
    bool show_progress;
} pack_options;

typedef struct {
    checkpoint source;
    inventory stock;
    qwriter writer;
    text_tools tools;
    buffer limitation;               /* see metadata_add() */
    cJSON *calibration, *evaluation; /* the sections, or NULL */
    uint64_t file_bytes;
} packer;

/* Reads no weight. `fallback` is as for plan_schemes(). Free the packer either way. */
bool pack_plan(packer *job, const char *location, const rule_set *rules, const scheme *fallback, qerror *err);

/* One of these two follows, and sets file_bytes. Writing replaces an earlier .qm file, and no other kind of file. */
bool pack_estimate(packer *job, qerror *err);
bool pack_write(packer *job, const char *path, const pack_options *options, qerror *err);

void pack_free(packer *job);
