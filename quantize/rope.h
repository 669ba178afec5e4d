/* Turns a config's RoPE settings, in either generation's spelling, into tables of frequencies. */
#pragma once

#include "quantize/family.h"

/* `settings` holds the values of the family's settings. The shape needs its head size and its context, which a scaling
 * may lengthen. */
bool rope_read_config(const family *kind, const cJSON *config, const cJSON *settings, decoder_shape *shape,
                      qerror *err);
