/* The two containers that torch.save() writes, a zip file and an older run of pickles. Each holds one pickled object
 * and the storages, or flat arrays, that its tensors refer to. */
#pragma once

#include "common/file.h"
#include "common/name_index.h"
#include "format/dtype.h"
#include "quantize/pickle.h"

enum { TORCH_MAGIC_BYTES = 4 };

typedef struct {
    const char *key;
    const dtype *type;
    uint64_t offset, bytes; /* inside the file */
} torch_storage;

typedef struct {
    arena memory;
    pickle object;
    name_index storages; /* by key */
} torch_archive;

bool torch_has_magic(const char start[TORCH_MAGIC_BYTES]);

/* Reads the pickle and finds the storages. Errors leave out the path. Close it either way. */
bool torch_archive_open(torch_archive *archive, const input_file *file, qerror *err);
void torch_archive_close(torch_archive *archive);

/* The storage that a value of the pickle refers to. Fails for any other value. */
bool torch_archive_find(const torch_archive *archive, const pickle_value *reference, torch_storage *storage,
                        qerror *err);
