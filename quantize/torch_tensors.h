/* Finds the tensors of a file that torch.save() wrote. */
#pragma once

#include "quantize/source_tensor.h"

typedef struct {
    arena *memory;     /* for the tensors' names and views */
    view_cache *cache; /* for those views */
    source_list *tensors;
    cJSON **model_args; /* gets the numbers that the file keeps under that key, if it has it; delete it either way */
    /* Gets torchao's subclasses and bitsandbytes' state as JSON, in the form of torchao's safetensors files. A tensor
     * inside one is appended under its path, such as "fc.weight.qdata" or "fc.weight.quant_state.4.0". */
    cJSON *descriptions;
} torch_destination;

/* Appends the tensors of the file's state dict, in its order. Entries that are no tensors are passed over. */
bool torch_tensors_read(const input_file *file, const torch_destination *to, qerror *err);
