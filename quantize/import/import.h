/* Recognizes a checkpoint that is already quantized (docs/import.md). */
#pragma once

#include "quantize/checkpoint.h"

/* Replaces the tensors of each quantized module by one coded weight, after which their index must be built anew. Fails
 * on a config that is not understood, and on quantized tensors that nothing explains. It reads no codes or scales. */
bool import_quantized_weights(checkpoint *source, qerror *err);
