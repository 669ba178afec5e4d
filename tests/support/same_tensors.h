/* Compares a checkpoint with a safetensors file. */
#pragma once

#include "quantize/checkpoint.h"

/* They must have the same names, shapes, types and bytes. */
void expect_same_tensors(const checkpoint *source, const char *twin_path);
