#include "common/error.h"

#include "common/text.h"

#include <stdarg.h>

void error_set(qerror *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void error_add_context(qerror *err, const char *format, ...) {
    qerror cause = *err, context;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    error_set(err, "%s: %s", context.message, cause.message);
}

void error_print(FILE *stream, const char *program, const qerror *err) {
    fprintf(stream, "%s: ", program);
    text_print_line(stream, err->message);
    fputc('\n', stream);
}
