/* Turns a config's RoPE settings into plain frequencies, so that the runtime knows no scaling. */
#pragma once

#include "format/decoder.h"

/* Reads "rope_parameters", or the older "rope_theta" and "rope_scaling". The shape's head size and context are set. */
bool rope_read_config(const cJSON *config, double default_theta, decoder_shape *shape, qerror *err);
