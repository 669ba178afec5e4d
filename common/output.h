/* Writes a file so that its path holds either what was there before or the whole new file, whatever happens. */
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>

/* The bytes go to "<path>.partial", which a failure, Ctrl-C or a termination signal removes. After a crash, the next
 * attempt takes that file over. A zeroed output_file is closed. A process writes one at a time. */
typedef struct {
    char *path, *partial_path;
    int descriptor;
} output_file;

/* Fails at once if the disk lacks `expected_bytes`, or if another process is writing the same path. */
bool output_open(output_file *file, const char *path, uint64_t expected_bytes, qerror *err);

/* From any thread. */
bool output_write(const output_file *file, uint64_t offset, const void *bytes, size_t size, qerror *err);

/* Syncs, renames and closes. */
bool output_commit(output_file *file, qerror *err);

/* Removes a file that was not committed. */
void output_discard(output_file *file);

bool output_whole_file(const char *path, const void *bytes, size_t size, qerror *err);
