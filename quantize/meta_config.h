/* Llama in Meta's and gpt-fast's layouts comes without a Hugging Face config. This makes one. */
#pragma once

#include "quantize/checkpoint.h"

/* If the tensors are named as in those layouts, leaves a "llama" config in source->config. Its facts come from the
 * first there is of config.json, params.json, the file's model_args, and the folder's name. */
bool meta_config_provide(checkpoint *source, qerror *err);
