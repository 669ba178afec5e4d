/* Cuts text into parts by a regular expression: the split step of SPEC.md. */
#pragma once

#include "runtime/tokenizer/section.h"

typedef struct splitter splitter;

splitter *splitter_open(span pattern, split_mode mode, bool invert, qerror *err);
void splitter_close(splitter *self);

/* Takes each part in turn. None is empty. False ends the splitting. */
typedef bool part_handler(void *context, span part);

/* Backtracking beyond a small allowance for each match is paid from *work_left; it is an error to run out. */
bool splitter_run(splitter *self, span text, part_handler *handle, void *context, size_t *work_left, qerror *err);
