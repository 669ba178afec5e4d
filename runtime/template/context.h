/* The memory, the budgets and the way out of one parse or one rendering.
 *
 * Nearly every operation of the interpreter can fail, so a failure jumps straight back to context_run(). Nothing
 * leaks on the way, because all memory comes from the context's arena. */
#pragma once

#include "common/memory.h"
#include "runtime/template/template.h"

#include <setjmp.h>

typedef struct {
    arena pool;
    size_t bytes, steps;       /* spent so far */
    unsigned depth, max_depth; /* of the recursion */
    unsigned line;             /* for errors; 0 outside the source */
    qerror *err;
    jmp_buf escape;
} context;

/* Calls `job`; false if it ended in context_fail(). The caller frees the pool in both cases. */
bool context_run(context *cx, void (*job)(context *cx, void *data), void *data);

[[noreturn]] void context_fail(context *cx, const char *format, ...) PRINTF_LIKE(2, 3);

/* Zeroed memory that lasts as long as the pool. */
void *context_alloc(context *cx, size_t bytes) __attribute__((returns_nonnull));

/* Every loop whose length a template can choose pays through one of these. */
void context_spend(context *cx, size_t steps);
void context_spend_bytes(context *cx, size_t bytes);

/* Around each level of recursion. */
void context_enter(context *cx);
void context_leave(context *cx);
