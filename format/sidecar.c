#include "format/sidecar.h"

#include <stddef.h>

const sidecar sidecars[] = {
    {"config.json", false},
    {"params.json", false},
    {"generation_config.json", false},
    {"tokenizer.json", false},
    {"tokenizer_config.json", false},
    {"special_tokens_map.json", false},
    {"added_tokens.json", false},
    {"chat_template.jinja", false},
    {"chat_template.json", false},
    {"preprocessor_config.json", false},
    {"processor_config.json", false},
    {"tokenizer.model", true},
    {"vocab.json", true},
    {"vocab.txt", true},
    {"merges.txt", true},
    {NULL, false},
};
