#include "runtime/template/context.h"

#include <stdarg.h>
#include <stdio.h>

enum { BYTES_PER_STEP = 8 };

bool context_run(context *cx, void (*job)(context *cx, void *data), void *data) {
    if (setjmp(cx->escape)) return false;
    job(cx, data);
    return true;
}

void context_fail(context *cx, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(cx->err->message, sizeof cx->err->message, format, args);
    va_end(args);
    if (cx->line) error_add_context(cx->err, "line %u", cx->line);
    longjmp(cx->escape, 1);
}

void *context_alloc(context *cx, size_t bytes) {
    cx->bytes += ROUND_UP(bytes, alignof(max_align_t));
    if (cx->bytes > TEMPLATE_MAX_MEMORY_BYTES)
        context_fail(cx, "the template needs more than %d MiB of memory", TEMPLATE_MAX_MEMORY_BYTES >> 20);
    return arena_alloc(&cx->pool, bytes, 1);
}

void context_spend(context *cx, size_t steps) {
    cx->steps += steps;
    if (cx->steps > TEMPLATE_MAX_STEPS) context_fail(cx, "the template takes more than %d steps", TEMPLATE_MAX_STEPS);
}

void context_spend_bytes(context *cx, size_t bytes) {
    context_spend(cx, DIV_UP(bytes, BYTES_PER_STEP));
}

void context_enter(context *cx) {
    context_spend(cx, 1);
    if (++cx->depth > cx->max_depth) context_fail(cx, "nesting or recursion is deeper than %u levels", cx->max_depth);
}

void context_leave(context *cx) {
    cx->depth--;
}
