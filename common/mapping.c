#include "common/mapping.h"

#include "common/litter.h"
#include "common/memory.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct mapping {
    struct mapping *older;
    uint8_t *start;
    size_t size;
    char *last_words; /* ready, since a handler can format nothing */
} mapping;

static mapping *newest;

static void explain_bus_error(int number, siginfo_t *cause, void *) {
    static atomic_flag is_ending = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&is_ending))
        pause();
    litter_remove_all();
    for (const mapping *open = newest; open; open = open->older)
        if ((uintptr_t)cause->si_addr - (uintptr_t)open->start < open->size) {
            [[maybe_unused]] ssize_t written = write(STDERR_FILENO, open->last_words, strlen(open->last_words));
            _exit(EXIT_FAILURE);
        }
    signal(number, SIG_DFL);
    raise(number);
}

static char *word_failure(const input_file *file) {
    qerror err;
    char *line = NULL;
    size_t size;
    FILE *stream = must(open_memstream(&line, &size));
    error_set(&err, "%s: the file was cut short while in use, or its disk failed", file->path);
    error_print(stream, program_invocation_short_name, &err);
    fclose(stream);
    return must(line);
}

uint8_t *mapping_open(const input_file *file, size_t size, qerror *err) {
    uint8_t *start = mmap(NULL, size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (start == MAP_FAILED) {
        error_set(err, "cannot map the file: %s", strerror(errno));
        return NULL;
    }
    mapping *added = must_alloc(1, sizeof *added);
    *added = (mapping){newest, start, size, word_failure(file)};
    newest = added;
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = explain_bus_error, .sa_flags = SA_SIGINFO}, NULL);
    return start;
}

void mapping_close(uint8_t *start) {
    mapping **link = &newest;
    while ((*link)->start != start)
        link = &(*link)->older;
    mapping *closed = *link;
    *link = closed->older;
    munmap(start, closed->size);
    free(closed->last_words);
    free(closed);
}
