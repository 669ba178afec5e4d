/* Where the entries of a zip file lie, so that they can be read in place. */
#pragma once

#include "common/file.h"
#include "common/memory.h"

typedef struct {
    const char *name;
    uint64_t offset, bytes; /* inside the file */
    bool is_plain;          /* neither compressed nor encrypted */
} zip_entry;

/* The entries live in `memory`. Their checksums are not compared. Errors leave out the path. */
bool zip_directory_read(const input_file *file, arena *memory, zip_entry **entries, size_t *count, qerror *err);
