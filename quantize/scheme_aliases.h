/* Other tools' names for schemes, and ours for the same thing. */
#pragma once

#include "common/error.h"
#include "common/memory.h"

#define ROTATED "-rot"

/* Whether the name ends in ROTATED, or starts with torchao's spinquant. */
bool scheme_asks_for_rotation(const char *name);

/* Our spelling, without what asks for rotation. NULL if another tool has the scheme and we do not. */
const char *scheme_alias_resolve(const char *name, arena *memory, qerror *err);

/* Whether users should be told what the name became. */
bool scheme_is_alias(const char *name);
