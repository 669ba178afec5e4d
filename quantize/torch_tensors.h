/* Finds the tensors of a file that torch.save() wrote. */
#pragma once

#include "quantize/source_tensor.h"

typedef struct {
    arena *memory;     /* for the tensors' names and views */
    view_cache *cache; /* for those views */
    source_list *tensors;
    cJSON **model_args; /* gets the numbers that the file keeps under that key, if it has it; delete it either way */
} torch_destination;

/* Appends the tensors of the file's state dict, in its order. Entries that are no tensors are passed over. */
bool torch_tensors_read(const input_file *file, const torch_destination *to, qerror *err);
