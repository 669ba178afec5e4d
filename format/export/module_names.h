/* How an export's config names modules. Loaders add and drop the wrappers in front of a checkpoint's names, such as
 * "model.", so a module goes by its bare name, which is what follows them. */
#pragma once

#include "common/json.h"

const char *bare_name(const char *name);

/* `mark` and then a regular expression for one module and all inside it. */
cJSON *module_pattern(const char *mark, const char *bare);

/* The list of modules that transformers and vLLM are not to convert. */
cJSON *skip_list(const char *const *bare_names, size_t count);
