#include "format/writer.h"

#include "common/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

enum {
    COMPRESSION_LEVEL = 7,
    COMPRESSED_CHUNK_BYTES = 11, /* an entry of the chunk table: its checksum does not shrink, its end does */
};

uint64_t place_tensors(qtensor *tensors, size_t count) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        tensors[i].offset = sizeof(qm_header) + bytes;
        bytes += tensors[i].bytes;
    }
    return bytes;
}

uint64_t tensors_end(const qtensor *tensors, size_t count) {
    return count ? tensors[count - 1].offset + tensors[count - 1].bytes : sizeof(qm_header);
}

bool qwriter_open(qwriter *writer, const char *path, uint64_t data_bytes, qerror *err) {
    if (!output_open(&writer->output, path, data_bytes + writer->sections.size, err)) return false;
    output_allocate(&writer->output, data_bytes);
    return true;
}

bool qwriter_put(qwriter *writer, uint64_t offset, const void *bytes, size_t size, qerror *err) {
    for (size_t done = 0; done < size; done += QM_MAX_CHUNK_BYTES) {
        size_t length = MIN_OF(size - done, QM_MAX_CHUNK_BYTES);
        qm_chunk chunk = {offset + done + length, qm_checksum((const char *)bytes + done, length)};
#pragma omp critical(chunk_table)
        {
            writer->chunks =
                must_reserve(writer->chunks, &writer->chunk_capacity, writer->chunk_count + 1, sizeof chunk);
            writer->chunks[writer->chunk_count++] = chunk;
        }
    }
    return output_write(&writer->output, offset, bytes, size, err);
}

bool qwriter_add_section(qwriter *writer, const char *name, const void *bytes, size_t size, qerror *err) {
    qm_section entry = {.bytes = size};
    assert(strlen(name) < sizeof entry.name && writer->directory.size < QM_MAX_SECTIONS * sizeof entry);
    memcpy(entry.name, name, strlen(name));
    if (!qm_count_section(&entry, &writer->expanded_bytes, err)) return false;
    size_t start = writer->sections.size, room = ZSTD_compressBound(size);
    char *stored = buffer_extend(&writer->sections, room);
    entry.stored_bytes = ZSTD_compress(stored, room, bytes, size, COMPRESSION_LEVEL);
    if (ZSTD_isError(entry.stored_bytes))
        return fail(err, "cannot compress the section \"%s\": %s", name, ZSTD_getErrorName(entry.stored_bytes));
    entry.checksum = qm_checksum(stored, entry.stored_bytes);
    buffer_truncate(&writer->sections, start + entry.stored_bytes);
    buffer_append(&writer->directory, &entry, sizeof entry);
    return true;
}

void qwriter_take_sections(qwriter *writer, qwriter *other) {
    buffer_append(&writer->sections, other->sections.data, other->sections.size);
    buffer_append(&writer->directory, other->directory.data, other->directory.size);
    writer->expanded_bytes += other->expanded_bytes;
    qwriter_free(other);
}

bool qwriter_add_json(qwriter *writer, const char *name, cJSON *value, qerror *err) {
    buffer text = {0};
    json_append_and_delete(&text, value);
    bool ok = qwriter_add_section(writer, name, text.data, text.size, err);
    buffer_free(&text);
    return ok;
}

static int compare_chunks(const void *a, const void *b) {
    uint64_t first = ((const qm_chunk *)a)->end, second = ((const qm_chunk *)b)->end;
    return (first > second) - (first < second);
}

static void sort_chunks(qwriter *writer) {
    if (writer->chunks) qsort(writer->chunks, writer->chunk_count, sizeof(qm_chunk), compare_chunks);
}

bool qwriter_holds_its_chunks(qwriter *writer, const qtensor *tensors, size_t count) {
    input_file written = output_as_input(&writer->output);
    char *bytes = must_resize(NULL, QM_MAX_CHUNK_BYTES, 1);
    const qtensor *tensor = tensors;
    qerror unreadable;
    bool holds = true;
    sort_chunks(writer);
    for (uint64_t i = 0, start = 0; holds && i < writer->chunk_count; start = writer->chunks[i++].end) {
        qm_chunk chunk = writer->chunks[i];
        for (; tensor < tensors + count && tensor->offset + tensor->bytes < chunk.end; tensor++)
            start = tensor->offset + tensor->bytes;
        start = MAX_OF(start, sizeof(qm_header));
        holds = chunk.end - start <= QM_MAX_CHUNK_BYTES &&
                input_read(&written, start, bytes, chunk.end - start, &unreadable) &&
                qm_checksum(bytes, chunk.end - start) == chunk.checksum;
    }
    free(bytes);
    return holds;
}

static bool add_tables(qwriter *writer, const qtensor *tensors, size_t count, uint64_t *file_bytes, qerror *err) {
    cJSON *index = must(cJSON_CreateArray());
    for (size_t i = 0; i < count; i++)
        cJSON_AddItemToArray(index, tensor_to_json(&tensors[i]));
    sort_chunks(writer);
    while (writer->chunk_count && writer->chunks[writer->chunk_count - 1].end > tensors_end(tensors, count))
        writer->chunk_count--;
    if (!qwriter_add_json(writer, SECTION_INDEX, index, err) ||
        !qwriter_add_section(writer, SECTION_CHUNKS, writer->chunks, writer->chunk_count * sizeof(qm_chunk), err))
        return false;
    *file_bytes = tensors_end(tensors, count) + writer->sections.size + writer->directory.size;
    return true;
}

bool qwriter_commit(qwriter *writer, const qtensor *tensors, size_t count, uint64_t *file_bytes, qerror *err) {
    if (!add_tables(writer, tensors, count, file_bytes, err)) return false;
    if (writer->max_bytes && *file_bytes > writer->max_bytes)
        return fail(err, "%s would take %" PRIu64 " bytes, more than the %" PRIu64 " asked for", writer->output.path,
                    *file_bytes, writer->max_bytes);
    const buffer *sections = &writer->sections, *directory = &writer->directory;
    uint64_t end = tensors_end(tensors, count);
    qm_header header = {
        .magic = QM_MAGIC,
        .version = QM_FORMAT_VERSION,
        .section_count = (uint32_t)(directory->size / sizeof(qm_section)),
        .file_bytes = *file_bytes,
        .data_bytes = end - sizeof header,
        .directory_checksum = qm_checksum(directory->data, directory->size),
    };
    header.checksum = qm_checksum(&header, offsetof(qm_header, checksum));
    return output_truncate(&writer->output, *file_bytes, err) &&
           output_write(&writer->output, end, sections->data, sections->size, err) &&
           output_write(&writer->output, end + sections->size, directory->data, directory->size, err) &&
           output_write(&writer->output, 0, &header, sizeof header, err) && output_commit(&writer->output, err);
}

bool qwriter_estimate(qwriter *writer, const qtensor *tensors, size_t count, size_t chunks, uint64_t *file_bytes,
                      qerror *err) {
    if (!add_tables(writer, tensors, count, file_bytes, err)) return false;
    *file_bytes += chunks * COMPRESSED_CHUNK_BYTES;
    return true;
}

void qwriter_free(qwriter *writer) {
    output_discard(&writer->output);
    free(writer->chunks);
    buffer_free(&writer->sections);
    buffer_free(&writer->directory);
    *writer = (qwriter){0};
}
