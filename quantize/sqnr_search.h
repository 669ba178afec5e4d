/* Gives each item whose scheme is open the smallest codebook scheme that holds an SQNR, or else keeps it in floats. */
#pragma once

#include "quantize/pack.h"

/* What an open item has before that. */
scheme sqnr_first_scheme(void);

/* From headers alone: what normally distributed weights would need. */
bool sqnr_guess_schemes(inventory *stock, double least_db, qerror *err);

/* Tries the schemes out, and closes the items. With a text or activations it judges each layer's output, and adds what
 * it found to the job's calibration. Otherwise, and where it knows no input, it judges the weights. */
bool sqnr_choose_schemes(packer *job, const pack_options *options, qerror *err);
