/* Compiles a tokenizer.json into the "tokenizer" section of SPEC.md. */
#pragma once

#include "common/buffer.h"

#include <cjson/cJSON.h>

/* Appends the section, which tokenizer_open() is then known to accept. Equal input gives equal bytes. Any piece that we
 * do not implement is refused by name. */
bool tokenizer_import(const cJSON *tokenizer_json, buffer *section, qerror *err);
