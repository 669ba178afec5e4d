/* How much more memory this process can take without swapping or being killed. */
#pragma once

#include "common/error.h"

#include <stdint.h>

/* Fails if `bytes` are more than the machine has available, or than the process's control group or limits allow.
 * `advice` ends the message. */
bool headroom_check(uint64_t bytes, const char *purpose, const char *advice, qerror *err);
