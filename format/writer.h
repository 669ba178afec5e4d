/* Writes a .qm file: tensor data in any order and from any thread, then the sections. */
#pragma once

#include "common/output.h"
#include "format/container.h"
#include "format/tensor.h"

/* A zeroed writer is ready for sections, and for qwriter_open(). */
typedef struct {
    output_file output;
    qm_chunk *chunks;
    size_t chunk_count, chunk_capacity;
    buffer sections, directory;
    uint64_t expanded_bytes; /* of the sections */
    uint64_t max_bytes;      /* if not 0, a larger file is not committed */
} qwriter;

/* Lays measured tensors back to back after the header. Returns the bytes that they take. */
uint64_t place_tensors(qtensor *tensors, size_t count);

/* The offset that follows placed tensors. */
uint64_t tensors_end(const qtensor *tensors, size_t count);

bool qwriter_open(qwriter *writer, const char *path, uint64_t data_bytes, qerror *err);

/* Writes a piece of one matrix or plain tensor as one chunk, or as several if it is over 1 MiB. The space past the
 * tensors may be filled too, from its start, as scratch that the commit drops. */
bool qwriter_put(qwriter *writer, uint64_t offset, const void *bytes, size_t size, qerror *err);

/* Whether the file still holds what its chunks say. Each tensor that has any must have all of them. */
bool qwriter_holds_its_chunks(qwriter *writer, const qtensor *tensors, size_t count);

bool qwriter_add_section(qwriter *writer, const char *name, const void *bytes, size_t size, qerror *err);

/* Takes `value` and deletes it. */
bool qwriter_add_json(qwriter *writer, const char *name, cJSON *value, qerror *err);

/* Appends the sections of a writer that has nothing else, and frees that one. */
void qwriter_take_sections(qwriter *writer, qwriter *other);

/* Once all the data is put: adds the index and the chunk table, syncs, and gives the file its name. */
bool qwriter_commit(qwriter *writer, const qtensor *tensors, size_t count, uint64_t *file_bytes, qerror *err);

/* In place of open, put and commit: the size that the file would have, with about `chunks` chunks. */
bool qwriter_estimate(qwriter *writer, const qtensor *tensors, size_t count, size_t chunks, uint64_t *file_bytes,
                      qerror *err);

/* Also removes a file that was not committed. */
void qwriter_free(qwriter *writer);
