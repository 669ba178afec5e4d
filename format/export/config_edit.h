/* Changes a config.json as text, since printing it anew would turn 1.0 into 1, which transformers' typed fields refuse.
 */
#pragma once

#include "common/json.h"

/* Drops every quantization config, at any depth, and adds `quantization` as the outermost object's unless it is NULL.
 * The text must then be a valid object. With `to_float32`, each dtype of 16 bits becomes that, as loaders compute in
 * the config's dtype. */
void config_edit(buffer *config, const cJSON *quantization, bool to_float32);

/* Makes a valid object say that the head is not tied to the embedding, at any depth. */
void config_untie(buffer *config);
