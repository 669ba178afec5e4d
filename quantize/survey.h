/* Measures how much each matrix matters: the KL divergence that noise in its weights would cause.
 *
 * For small noise that is half the mean square of what the noise does to the log-probability of tokens which the model
 * itself samples. One pass forward and one back give it for all matrices at once.
 *
 * The tokens are taken one by one. That leaves out what adds up in attention, when noise in the values meets a part of
 * the input that all tokens share; but such a part is what feedback cancels first. */
#pragma once

#include "quantize/layered.h"
#include "runtime/host_math.h"

/* Of the calibration's tokens, it takes this many at most. */
size_t survey_tokens(token_runs runs);
uint64_t survey_memory_bytes(const inventory *stock, token_runs runs);

/* Sets, for each item of the network that is a matrix, the divergence for each unit of relative squared error, as the
 * item's scheme would spread that. `bar`, which may be NULL, advances by the tokens, once for each layer and direction.
 */
bool survey_sensitivities(const checkpoint *source, const inventory *stock, const host_math *math, token_runs runs,
                          progress *bar, double *sensitivities, qerror *err);
