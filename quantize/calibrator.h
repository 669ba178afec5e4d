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

/* Takes the tokens through the next layer; with `layer` one past the last, into the head. Fills the `stats` of each
 * stage, except those that are empty. */
bool calibrator_measure(calibrator *self, uint32_t layer, input_stats stats[LAYER_STAGES], progress *bar, qerror *err);
