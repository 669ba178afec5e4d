/* Reads a .qm file (SPEC.md). Safe to share between threads. Every error names the file. */
#pragma once

#include "format/container.h"
#include "format/tensor.h"

typedef struct qfile qfile;

/* Maps `path` and validates its header, directory and index; no weight is read. Tensors and data borrow the mapping
 * until qfile_close(). */
qfile *qfile_open(const char *path, qerror *err);
void qfile_close(qfile *file);

/* Stands for a file whose tensors lie at their offsets from `bytes`, which it borrows. It has no index and no sections,
 * and every check passes. */
qfile *qfile_over_memory(const char *name, uint8_t *bytes);

const char *qfile_path(const qfile *file);
uint64_t qfile_bytes(const qfile *file);

/* In file order, which is the order in which a token uses them. They lie back to back. */
const qtensor *qfile_tensors(const qfile *file, size_t *count);
const qtensor *qfile_find_tensor(const qfile *file, const char *name);

/* The mapped bytes at `offset`. Nothing that depends on them may leave the program before qfile_check() has passed. */
const uint8_t *qfile_data(const qfile *file, uint64_t offset);

/* Compares the checksums of the chunks that overlap a range of tensor data, unless that was done before. The error
 * names the damaged tensor. A long range is shared among OpenMP's threads when called outside a parallel region. */
bool qfile_check(const qfile *file, uint64_t offset, uint64_t bytes, qerror *err);

/* Whether all of a range has passed that check. */
bool qfile_is_checked(const qfile *file, uint64_t offset, uint64_t bytes);

/* A chunk is checked once, so a result that depends on one is good only if this passes afterwards. */
bool qfile_check_unchanged(const qfile *file, qerror *err);

/* Checks a plain tensor of a float type and writes its elements as floats. */
bool qfile_read_floats(const qfile *file, const qtensor *tensor, float *values, qerror *err);

/* The name of the section at `index`, or NULL past the last. */
const char *qfile_section_name(const qfile *file, size_t index);
bool qfile_has_section(const qfile *file, const char *name);

/* Checks a section and appends it, decompressed, to `out`. A missing one is an error. */
bool qfile_read_section(const qfile *file, const char *name, buffer *out, qerror *err);
cJSON *qfile_read_json(const qfile *file, const char *name, qerror *err);

/* Appends the source's model_type. */
bool qfile_read_architecture(const qfile *file, buffer *out, qerror *err);
