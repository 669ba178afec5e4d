/* Packs a checkpoint: first a plan from its headers and small files, then one pass over the weights. */
#pragma once

#include "format/writer.h"
#include "quantize/inventory.h"
#include "quantize/metadata.h"
#include "quantize/rules.h"

enum { DEFAULT_CALIBRATION_TOKENS = 8192, MAX_CALIBRATION_TOKENS = 1 << 24 };

/* What a search is to reach: the most bytes of the file, the most bits for each weight, or the least SQNR in dB. */
typedef enum { NO_GOAL, GOAL_SIZE, GOAL_BITS, GOAL_SQNR } goal_kind;

typedef struct {
    goal_kind kind;
    double value;
} pack_goal;

/* What the rules leave open gets what the goal's search chooses, else the fallback, and with neither stays as it is. */
typedef struct {
    const rule_set *rules;
    const scheme *fallback;
    pack_goal goal;
    bool rotates;
    bool has_activations;
    bool fallback_is_default; /* nobody asked for it, so a checkpoint that is already quantized goes without */
} pack_request;

/* Each path may be NULL. Calibration takes the activations, else the text, else text that the model samples itself. */
typedef struct {
    const char *calibration_text, *activations, *save_activations, *evaluation_text;
    const char *map;                              /* where the rules came from, so that no output replaces it */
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
    pack_goal goal;
    uint64_t data_budget; /* under GOAL_SIZE and GOAL_BITS: the most bytes that the tensors may take */
    uint64_t file_bytes;
} packer;

/* Reads no weight, so what a search is to choose is only guessed. Free the packer either way. */
bool pack_plan(packer *job, const char *location, const pack_request *request, qerror *err);

/* One of these two follows, and sets file_bytes. Writing replaces an earlier .qm file, and no other kind of file. */
bool pack_estimate(packer *job, qerror *err);
bool pack_write(packer *job, const char *path, const pack_options *options, qerror *err);

void pack_free(packer *job);

/* Whether the widths of some items are still to be shared out of data_budget. */
bool pack_chooses_widths(const packer *job);

/* The job's calibration section, which is started if it has none. 0 tokens stands for an unknown number. */
cJSON *pack_calibration(packer *job, uint64_t tokens);
