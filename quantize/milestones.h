/* How far a calibrated pack has come, kept in a journal after its tensors. */
#pragma once

#include "quantize/journal.h"
#include "quantize/layer_pack.h"
#include "quantize/pack.h"

typedef struct {
    uint64_t sampled_tokens, layers, items; /* the head counts as a layer */
    uint64_t staged_bytes, chunks;
    uint64_t has_widths; /* whether the survey is done */
} work_done;

/* It must stay where it is. */
typedef struct {
    packer *job;
    work_done done;
    input_gaps *gaps; /* of each item */
    double *sqnr_db;  /* likewise */
    uint8_t *bits;    /* likewise */
    journal log;      /* which may be given more to track before milestones_open() */
    bool resumed;
} milestones;

/* `facts` holds what decides the result, beside the job's checkpoint and plan. The journal leaves `staged_bytes` free
 * after the tensors, however wide the open ones become. */
void milestones_init(milestones *self, packer *job, buffer *facts, uint64_t staged_bytes);
void milestones_free(milestones *self);

/* Opens the job's writer. If the partial file holds the same job's work, and whole, that is restored. */
bool milestones_open(milestones *self, const char *path, qerror *err);

/* From then on, the partial file outlasts a signal. */
bool milestones_save(milestones *self, bool with_last_part, qerror *err);
