/* Fills a new or empty folder so that it ends up either whole or as it was, whatever happens. */
#pragma once

#include "common/memory.h"

/* The files are written in a hidden folder inside it, which a failure or a signal removes; after a crash, the next
 * attempt does. A zeroed output_folder is closed. */
typedef struct {
    arena memory;
    const char *path, *staging;
    int descriptor;
    bool is_new;
    const char **names;
    size_t count, capacity;
} output_folder;

/* Fails if the folder holds anything, or if another process is filling it. Close it either way. */
bool output_folder_open(output_folder *folder, const char *path, qerror *err);

/* The path at which to write the file `name`. */
const char *output_folder_add(output_folder *folder, const char *name);

/* Moves the files into place, `last` after the others. */
bool output_folder_commit(output_folder *folder, const char *last, qerror *err);

/* Removes what was not committed. */
void output_folder_close(output_folder *folder);
