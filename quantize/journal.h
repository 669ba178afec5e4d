/* Keeps a long job's state inside its unfinished output, so that the same job can go on after it was stopped.
 *
 * Two slots take turns, and each has a checksum: however a write is cut off, the state before it is still there. */
#pragma once

#include "common/output.h"

enum { MAX_JOURNAL_PARTS = 8 };

/* Start with the first three set. */
typedef struct {
    const output_file *file;
    uint64_t offset;
    uint64_t fingerprint; /* of all that decides the job's result */

    struct {
        void *bytes;
        size_t size;
    } parts[MAX_JOURNAL_PARTS];
    size_t part_count;
    uint64_t serial;
} journal;

/* Adds memory to the state. */
void journal_track(journal *log, void *bytes, size_t size);

/* The offset that follows both slots; a multiple of 64. */
uint64_t journal_end(const journal *log);

/* Saves the first `parts` of the state. */
bool journal_save(journal *log, size_t parts, qerror *err);

/* Restores the parts that this job saved last. If there are none it returns false, and may have overwritten any. */
bool journal_restore(journal *log);
