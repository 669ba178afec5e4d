#include "common/litter.h"

#include "common/memory.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* None is ever freed, since a handler on another thread may be reading it. */
typedef struct entry {
    struct entry *older;
    const char *path;
    _Atomic bool is_litter;
} entry;

static entry *_Atomic newest;

void litter_remove_all(void) {
    for (const entry *file = newest; file; file = file->older)
        if (file->is_litter) unlink(file->path);
    for (const entry *folder = newest; folder; folder = folder->older)
        if (folder->is_litter) rmdir(folder->path);
}

static void remove_all_and_stop(int number) {
    litter_remove_all();
    raise(number);
}

static void remove_on_any_exit(void) {
    atexit(litter_remove_all);
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGQUIT, SIGXCPU};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) != 0 || action.sa_handler != SIG_DFL) continue; /* as under nohup */
        action = (struct sigaction){.sa_handler = remove_all_and_stop, .sa_flags = (int)SA_RESETHAND};
        sigaction(numbers[i], &action, NULL);
    }
}

static entry *find(const char *path) {
    entry *found = newest;
    while (found && strcmp(found->path, path) != 0)
        found = found->older;
    return found;
}

void litter_add(const char *path) {
    if (!newest) remove_on_any_exit();
    entry *added = find(path);
    if (!added) {
        added = must_alloc(1, sizeof *added);
        *added = (entry){.older = newest, .path = must_format("%s", path)};
        newest = added;
    }
    added->is_litter = true;
}

void litter_forget(const char *path) {
    entry *found = find(path);
    if (found) found->is_litter = false;
}
