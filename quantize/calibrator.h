/* Measures the inputs of the network's linear layers, by running tokens through the source. */
#pragma once

#include "quantize/input_stats.h"
#include "quantize/layered.h"

/* A zeroed one is closed. An open one must stay where it is. */
typedef struct {
    layered_model source;
    const host_math *math;
    token_runs runs; /* the ids may be filled in after opening */
} calibrator;

/* Close it either way. */
bool calibrator_open(calibrator *self, const checkpoint *source, const host_math *math, token_runs runs, qerror *err);
void calibrator_close(calibrator *self);

/* An expert that gets fewer would be fitted to their accidents, so it counts as one that got none. */
enum { MIN_EXPERT_TOKENS = 32 };

/* Takes the tokens through the next layer; with `layer` one past the last, into the head. Fills the `stats` of each of
 * its `count` inputs, except those that are empty. */
bool calibrator_measure(calibrator *self, uint32_t layer, input_stats *stats, uint32_t count, progress *bar,
                        qerror *err);
