/* Values as text, the way Python's str() and json.dumps() write them. */
#pragma once

#include "runtime/template/value.h"

typedef struct {
    value indent; /* a string; absent for a single line */
    value item_separator, key_separator;
    bool ascii_only, sort_keys;
} json_style;

value value_to_string(context *cx, value v);
value value_to_json(context *cx, value v, const json_style *style);
