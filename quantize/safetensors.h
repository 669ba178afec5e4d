/* Reads and validates the header of a safetensors file. */
#pragma once

#include "quantize/source_tensor.h"

/* Appends the file's tensors in the order of their data. Their names go into `names`. `descriptions`, which may be
 * NULL, gets those of torchao's subclasses. */
bool safetensors_read(const input_file *file, arena *names, source_list *tensors, cJSON *descriptions, qerror *err);
