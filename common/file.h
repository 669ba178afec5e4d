/* Reading files. Every error names the path. */
#pragma once

#include "common/buffer.h"

#include <stdint.h>
#include <time.h>

/* A regular file, open for reads at any offset from any thread. A zeroed one is closed. */
typedef struct {
    char *path;
    int descriptor;
    uint64_t size;
    struct timespec modified;
} input_file;

bool input_open(input_file *file, const char *path, qerror *err);
bool input_read(const input_file *file, uint64_t offset, void *bytes, size_t size, qerror *err);

/* Fails if the file was written since it was opened, so that what was read of it may not belong together. */
bool input_check_unchanged(const input_file *file, qerror *err);

/* Appends bytes that change whenever the file is written or replaced. */
void input_append_stamp(const input_file *file, buffer *out);

void input_close(input_file *file);

/* Appends a whole file or pipe of at most `limit` bytes to `out`. */
bool file_read_all(const char *path, size_t limit, buffer *out, qerror *err);
bool stream_read_all(int descriptor, const char *name, size_t limit, buffer *out, qerror *err);

enum { MAX_REPORT_BYTES = 1 << 16 }; /* of a file under /proc or /sys */

/* The number at `index` among those that follow `label` in such a file, or NaN. */
double reported_number(const char *path, const char *label, int index);

/* True for a broken symbolic link too, so that reading it reports the damage. */
bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool path_is_same_file(const char *a, const char *b);
