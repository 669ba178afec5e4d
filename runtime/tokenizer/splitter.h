/* Cuts text into parts by a regular expression: the split step of SPEC.md. */
#pragma once

#include "runtime/tokenizer/section.h"

typedef struct splitter splitter;

splitter *splitter_open(span source, split_mode mode, bool invert, qerror *err);
void splitter_close(splitter *self);

/* Takes each part in turn. None is empty. False ends the splitting. */
typedef bool part_handler(void *context, span part);

/* Pays from *work_left as pattern_find() does. */
bool splitter_run(splitter *self, span text, part_handler *handle, void *context, size_t *work_left, qerror *err);
