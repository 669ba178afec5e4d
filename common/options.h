/* Command lines, described by a table from which both parsing and --help follow. */
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>

enum { MAX_OPTIONS = 48, MAX_REPEATS = 64, MAX_OPERANDS = 2, MAX_THREADS = 1024, UNSET = -1 };

typedef struct {
    const char *items[MAX_REPEATS];
    size_t count;
} text_list;

/* Exactly one of the targets is set. A target keeps its value unless the option is given. */
typedef struct {
    const char *name;
    int letter;        /* or 0 */
    const char *value; /* what --help calls it; for a choice, the words with | between them */
    const char *help;
    bool *flag;
    const char **text;
    text_list *texts;
    int *choice; /* the word's place in `value` */
    int64_t *count;
    double *number;
    double min, max; /* of a count or a number */
    unsigned modes;  /* if not 0, the program's modes in which it means something, as bits */
    bool was_given;
} option;

typedef struct {
    const char *program;
    const char *usage, *examples; /* before and after the options in --help */
    const char *operand_names[MAX_OPERANDS];
    size_t required_operands;
    option *options; /* ends with a NULL name */
    const char *operands[MAX_OPERANDS];
} command_line;

/* Returns only if there is work to do: --help and --version end the program, and so does wrong usage. */
void command_line_parse(command_line *line, int argc, char **argv);

/* Ends the program if an option was given that has no effect in `mode`. */
void command_line_check_mode(const command_line *line, unsigned mode, const char *mode_name);

/* Prints one line and ends the program with EXIT_USAGE. */
[[noreturn]] void usage_error(const command_line *line, const char *format, ...) PRINTF_LIKE(2, 3);

/* What main() returns. It prints the error, if there is one or if stdout could not be written. */
int exit_status(const command_line *line, bool ok, const qerror *err);
