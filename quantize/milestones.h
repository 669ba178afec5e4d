/* How far a calibrated pack has come, kept in a journal after its tensors. */
#pragma once

#include "quantize/awq.h"
#include "quantize/journal.h"
#include "quantize/pack.h"

typedef struct {
    uint64_t sampled_tokens, layers, items; /* the head counts as a layer */
    uint64_t staged_bytes, chunks;
} work_done;

/* It must stay where it is. */
typedef struct {
    packer *job;
    work_done done;
    awq_gaps *gaps;  /* of each item */
    double *sqnr_db; /* likewise */
    journal log;     /* which may be given more to track before milestones_open() */
    bool resumed;
} milestones;

/* `facts` holds what decides the result, beside the job's checkpoint and plan. The journal leaves `staged_bytes` free
 * after the tensors. */
void milestones_init(milestones *self, packer *job, buffer *facts, uint64_t staged_bytes);
void milestones_free(milestones *self);

/* Opens the job's writer. If the partial file holds the same job's work, and whole, that is restored. */
bool milestones_open(milestones *self, const char *path, qerror *err);

/* From then on, the partial file outlasts a signal. */
bool milestones_save(milestones *self, bool with_last_part, qerror *err);
