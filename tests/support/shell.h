/* Runs the three programs as a shell would, and keeps what the last command wrote. */
#pragma once

#include "common/json.h"

extern buffer out, errors;
extern cJSON *result; /* `out`, if it is JSON */

/* In the scratch folder, with the programs on the path. */
void run(int expected_status, const char *format, ...) PRINTF_LIKE(2, 3);

/* The command must print one line, on stderr, that holds `part`. */
void expect_one_message(int status, const char *command, const char *part);

/* A member of `result`. */
double number(const char *key);
