/* Writes a file so that its path holds either what was there before or the whole new file, whatever happens. */
#pragma once

#include "common/file.h"

/* The bytes go to "<path>.partial", which a failure, Ctrl-C or a termination signal removes. After a crash, the next
 * attempt takes that file over. A zeroed output_file is closed. */
typedef struct {
    char *path, *partial_path;
    int descriptor;
} output_file;

/* Fails if writing `path` would destroy the file `input`. Either may be NULL. */
bool output_check_spares(const char *path, const char *input, qerror *err);

/* Fails because `path` holds a file that is not of the `kind` to be written. */
bool fail_to_replace(const char *path, const char *kind, qerror *err);

/* Fails so if that file is not empty, and does not start with `magic`. */
bool output_check_kind(const char *path, const void *magic, size_t size, const char *kind, qerror *err);

/* Fails at once if the disk lacks `expected_bytes`, or if another process is writing the same path. */
bool output_open(output_file *file, const char *path, uint64_t expected_bytes, qerror *err);

/* The same, but what an earlier attempt left stays, and no signal removes it. output_reserve() must follow. */
bool output_reopen(output_file *file, const char *path, qerror *err);

/* Fails if the disk has no room for the file to grow to `bytes`. */
bool output_reserve(const output_file *file, uint64_t bytes, qerror *err);
/* Gives the file that size and its blocks at once, where the file system can, which makes writing them cheaper. */
void output_allocate(const output_file *file, uint64_t bytes);
bool output_truncate(const output_file *file, uint64_t bytes, qerror *err);

/* Whether the partial file outlasts a signal. */
void output_keep_if_stopped(const output_file *file, bool keep);

/* What has been written so far, for input_read(). It borrows the file, and is not closed. */
input_file output_as_input(const output_file *file);

/* Takes the disk space for the first `bytes`, and maps them for reading and writing until munmap(). */
uint8_t *output_map(const output_file *file, uint64_t bytes, qerror *err);

/* From any thread. */
bool output_write(const output_file *file, uint64_t offset, const void *bytes, size_t size, qerror *err);

/* Syncs, renames and closes. */
bool output_commit(output_file *file, qerror *err);

/* Removes a file that was not committed. */
void output_discard(output_file *file);

/* Closes it and leaves the partial file, for output_reopen(). */
void output_suspend(output_file *file);

bool output_whole_file(const char *path, const void *bytes, size_t size, qerror *err);

/* False if another process holds the lock. A file system that has no locks goes without. */
bool output_lock(int descriptor);

/* Fails with errno's reason. */
bool fail_to_write(const char *path, qerror *err);
