/* The one way to fail: return false or NULL, and leave a message that only a main() prints. */
#pragma once

#include <stdio.h>

#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

enum { EXIT_USAGE = 2 };

typedef struct {
    char message[1024];
} qerror;

void error_set(qerror *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Puts "<context>: " in front of the message. */
void error_add_context(qerror *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Prints "<program>: <message>" as one line, with control characters made visible. */
void error_print(FILE *stream, const char *program, const qerror *err);

/* Both are false, for `return fail(err, ...)`. They are macros so that static analysis sees it. */
#define fail(...) (error_set(__VA_ARGS__), always_false())
#define fail_in(...) (error_add_context(__VA_ARGS__), always_false())

static inline bool always_false(void) {
    return false;
}
