#include "common/options.h"

#include "common/memory.h"
#include "common/text.h"
#include "common/version.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_CODE = 256, HELP_CODE = 'h', VERSION_CODE = FIRST_CODE - 1, HELP_COLUMN = 28 };

void usage_error(const command_line *line, const char *format, ...) {
    qerror problem, err;
    va_list args;
    va_start(args, format);
    vsnprintf(problem.message, sizeof problem.message, format, args);
    va_end(args);
    error_set(&err, "%s (see %s --help)", problem.message, line->program);
    error_print(stderr, line->program, &err);
    exit(EXIT_USAGE);
}

int exit_status(const command_line *line, bool ok, const qerror *err) {
    qerror unwritten;
    if (ok && (fflush(stdout) != 0 || ferror(stdout))) {
        ok = fail(&unwritten, "cannot write the output: %s", strerror(errno));
        err = &unwritten;
    }
    if (!ok) error_print(stderr, line->program, err);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static void print_help(const command_line *line) {
    printf("%s\nOptions:\n", line->usage);
    for (const option *entry = line->options; entry->name; entry++) {
        int width = entry->letter ? printf("  -%c, ", entry->letter) : printf("      ");
        width += printf("--%s %s", entry->name, entry->value ? entry->value : "");
        printf("%*s%s\n", MAX_OF(HELP_COLUMN - width, 2), "", entry->help);
    }
    printf("%-*sprint this text\n%-*sprint the release\n\n%s", HELP_COLUMN, "  -h, --help", HELP_COLUMN,
           "      --version", line->examples);
}

static int parse_choice(const command_line *line, const option *entry, const char *word) {
    const char *choice = entry->value;
    for (int index = 0; *choice; index++) {
        size_t length = strcspn(choice, "|");
        if (strlen(word) == length && strncmp(choice, word, length) == 0) return index;
        choice += length + (choice[length] != '\0');
    }
    usage_error(line, "--%s takes %s, not \"%s\"", entry->name, entry->value, word);
}

static double parse_number(const command_line *line, const option *entry, const char *word) {
    char *end;
    double value = entry->count ? (double)strtoll(word, &end, 10) : strtod(word, &end);
    if (end == word || *end || !(value >= entry->min && value <= entry->max))
        usage_error(line, "--%s takes a %snumber from %.16g to %.16g, not \"%s\"", entry->name,
                    entry->count ? "whole " : "", entry->min, entry->max, word);
    return value;
}

static void store(const command_line *line, option *entry, const char *word) {
    if (entry->text && entry->was_given) usage_error(line, "--%s is given twice", entry->name);
    if (entry->texts && entry->texts->count == MAX_REPEATS)
        usage_error(line, "--%s is given more than %d times", entry->name, MAX_REPEATS);
    entry->was_given = true;
    if (entry->flag) *entry->flag = true;
    if (entry->text) *entry->text = word;
    if (entry->texts) entry->texts->items[entry->texts->count++] = word;
    if (entry->choice) *entry->choice = parse_choice(line, entry, word);
    if (entry->count) *entry->count = (int64_t)parse_number(line, entry, word);
    if (entry->number) *entry->number = parse_number(line, entry, word);
}

[[noreturn]] static void refuse_unknown(const command_line *line, const char *word) {
    if (!text_starts_with(word, "--") || (optopt && optopt < VERSION_CODE && optopt != HELP_CODE))
        usage_error(line, "unknown option -%c", optopt);
    nearest_name nearest = {.wanted = word + 2};
    for (const option *entry = line->options; entry->name; entry++)
        nearest_name_offer(&nearest, entry->name);
    usage_error(line, "unknown option %s; did you mean --%s?", word, nearest.best);
}

static void add_operand(command_line *line, size_t *count, const char *word) {
    if (*count == MAX_OPERANDS || !line->operand_names[*count]) usage_error(line, "unexpected argument \"%s\"", word);
    line->operands[(*count)++] = word;
}

/* The number of a closed stream would go to the next file that is opened, and our messages into that file. */
static void occupy_closed_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
}

void command_line_parse(command_line *line, int argc, char **argv) {
    occupy_closed_streams();
    struct option longs[MAX_OPTIONS + 3] = {{"help", no_argument, NULL, HELP_CODE},
                                            {"version", no_argument, NULL, VERSION_CODE}};
    char shorts[2 * MAX_OPTIONS + 4] = "-:h"; /* operands come in order, as code 1; a missing value gives ':' */
    option *by_code[FIRST_CODE + MAX_OPTIONS] = {0};
    for (int i = 0; line->options[i].name; i++) {
        option *entry = by_code[FIRST_CODE + i] = &line->options[i];
        longs[2 + i] =
            (struct option){entry->name, entry->flag ? no_argument : required_argument, NULL, FIRST_CODE + i};
        if (!entry->letter) continue;
        by_code[entry->letter] = entry;
        snprintf(shorts + strlen(shorts), 3, "%c%s", entry->letter, entry->flag ? "" : ":");
    }
    size_t operands = 0;
    for (int code; (code = getopt_long(argc, argv, shorts, longs, NULL)) != -1;) {
        if (code == HELP_CODE) print_help(line);
        if (code == VERSION_CODE) printf("%s %s\n", line->program, QPACK_VERSION);
        if (code == HELP_CODE || code == VERSION_CODE) exit(exit_status(line, true, NULL));
        if (code == ':') usage_error(line, "%s needs a value", argv[optind - 1]);
        if (code == 1)
            add_operand(line, &operands, optarg);
        else if (by_code[code])
            store(line, by_code[code], optarg);
        else
            refuse_unknown(line, argv[optind - 1]);
    }
    while (optind < argc)
        add_operand(line, &operands, argv[optind++]);
    assert(line->required_operands <= MAX_OPERANDS);
    if (operands < line->required_operands) usage_error(line, "%s is missing", line->operand_names[operands]);
}

void command_line_check_mode(const command_line *line, unsigned mode, const char *mode_name) {
    for (const option *entry = line->options; entry->name; entry++)
        if (entry->was_given && entry->modes && !(entry->modes & mode))
            usage_error(line, "--%s does not go with %s", entry->name, mode_name);
}
