/* Reads the quantization_config that transformers saves for torchao as a rules file. */
#pragma once

#include "common/json.h"

/* True for a quantization_config, for a whole config.json that has one, and for a bare torchao config object. */
bool is_torchao_config(const cJSON *value);

/* The same choices in our own notation. Fails on whatever has no equivalent. */
cJSON *torchao_config_to_rules(const cJSON *value, qerror *err);
