/* Reads and validates the header of a safetensors file. */
#pragma once

#include "quantize/source_tensor.h"

/* Appends the file's tensors in the order of their data. Their names go into `names`. */
bool safetensors_read(const input_file *file, arena *names, source_list *tensors, qerror *err);
