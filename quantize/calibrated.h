/* The pack that needs activations: gets them a layer at a time, writes that layer, and notes how far it has come. */
#pragma once

#include "quantize/pack.h"

/* Opens the job's writer, writes every tensor, and describes the calibration. If the same job was stopped before,
 * it goes on from the last layer that was finished then. */
bool calibrated_write(packer *job, const char *path, const pack_options *options, qerror *err);
