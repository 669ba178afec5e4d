/* Chat templates: the part of Jinja that they use, rendered as transformers renders it. What we do not implement is
 * an error that names the construct and its line. Templates come from strangers' files, so all work is bounded. */
#pragma once

#include "common/buffer.h"

#include <cjson/cJSON.h>

enum {
    TEMPLATE_MAX_SOURCE_BYTES = 1 << 20,
    TEMPLATE_MAX_NESTING = 200,           /* of blocks and expressions in the source */
    TEMPLATE_MAX_DEPTH = 1000,            /* of blocks, expressions, macro calls and data while rendering */
    TEMPLATE_MAX_RANGE = 100000,          /* items of one range(), as in Jinja's sandbox */
    TEMPLATE_MAX_STEPS = 25000000,        /* a step is one operation, one item visited or a few bytes handled */
    TEMPLATE_MAX_TEXT_BYTES = 64 << 20,   /* of the output, and of any one string */
    TEMPLATE_MAX_MEMORY_BYTES = 384 << 20 /* of all the values that one rendering makes */
};

typedef struct chat_template chat_template;

/* Parses UTF-8 source, which the result does not borrow. Errors start with "line N: ". */
chat_template *template_parse(const char *source, size_t size, qerror *err);

/* Appends the rendering to `out`, or fails and leaves `out` as it was. `variables` is an object: messages,
 * add_generation_prompt, bos_token and so on. Its whole numbers become integers; its strings must be UTF-8, and its
 * keys distinct. As in transformers, `tools` and `documents` are none unless given. Threads may share a template. */
bool template_render(const chat_template *parsed, const cJSON *variables, buffer *out, qerror *err);

void template_free(chat_template *parsed);
