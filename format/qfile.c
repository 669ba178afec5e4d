#include "format/qfile.h"

#include "common/mapping.h"
#include "common/memory.h"
#include "common/name_index.h"
#include "common/wrong_file.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <zstd.h>

#define GET_ANOTHER "copy or pack the file again"

enum { MAGIC_NAME_BYTES = 3 }; /* the rest of the magic shows whether line ends were converted */

typedef struct {
    qm_section entry;
    uint64_t offset;
} section;

struct qfile {
    input_file input;
    uint8_t *mapping;
    qm_header header;
    section *sections;
    cJSON *index; /* owns the tensors' strings */
    qtensor *tensors;
    name_index by_name;
    buffer chunk_table;
    const qm_chunk *chunks;
    size_t chunk_count;
    atomic_bool *chunk_is_checked;
};

static uint64_t data_end(const qfile *file) {
    return sizeof(qm_header) + file->header.data_bytes;
}

static bool read_header(qfile *file, qerror *err) {
    qm_header *header = &file->header;
    uint64_t size = file->input.size;
    char start[TELLING_BYTES] = "";
    if (!input_read(&file->input, 0, start, MIN_OF(size, sizeof start), err)) return false;
    memcpy(header, start, sizeof *header);
    if (memcmp(start, QM_MAGIC, MAGIC_NAME_BYTES) != 0)
        return check_file_kind(start, size, "a .qm file", err) &&
               fail(err, "not a .qm file; qpack makes one from a checkpoint");
    if (size < sizeof *header) return fail(err, "the file was cut short in its header; " GET_ANOTHER);
    if (memcmp(start, QM_MAGIC, sizeof QM_MAGIC) != 0 ||
        header->checksum != qm_checksum(header, offsetof(qm_header, checksum)))
        return fail(err, "the header is damaged; " GET_ANOTHER);
    if (header->version != QM_FORMAT_VERSION)
        return fail(err, "the file has format version %" PRIu32 ", and this release reads version %d; upgrade qpack",
                    header->version, QM_FORMAT_VERSION);
    if (header->file_bytes != size)
        return fail(err, "the file %s: it has %" PRIu64 " bytes, and should have %" PRIu64 "; " GET_ANOTHER,
                    size < header->file_bytes ? "was cut short" : "is too long", size, header->file_bytes);
    if (header->section_count > QM_MAX_SECTIONS) return fail(err, "more than %d sections", QM_MAX_SECTIONS);
    if (header->data_bytes > size || data_end(file) + header->section_count * sizeof(qm_section) > size)
        return fail(err, "the header's sizes do not fit the file");
    return true;
}

static const section *find_section(const qfile *file, const char *name) {
    for (uint32_t i = 0; i < file->header.section_count; i++)
        if (strcmp(file->sections[i].entry.name, name) == 0) return &file->sections[i];
    return NULL;
}

static bool read_directory(qfile *file, qerror *err) {
    size_t count = file->header.section_count;
    uint64_t start = file->header.file_bytes - count * sizeof(qm_section), offset = data_end(file), expanded = 0;
    if (qm_checksum(file->mapping + start, count * sizeof(qm_section)) != file->header.directory_checksum)
        return fail(err, "the directory is damaged; " GET_ANOTHER);
    file->sections = must_alloc(count, sizeof *file->sections);
    for (size_t i = 0; i < count; i++) {
        qm_section *entry = memcpy(&file->sections[i].entry, file->mapping + start + i * sizeof *entry, sizeof *entry);
        if (entry->name[sizeof entry->name - 1] || find_section(file, entry->name) != &file->sections[i] ||
            entry->stored_bytes > start - offset)
            return fail(err, "entry %zu of the directory is not valid", i);
        if (!qm_count_section(entry, &expanded, err)) return false;
        file->sections[i].offset = offset;
        offset += entry->stored_bytes;
    }
    return offset == start || fail(err, "the sections do not fill their part of the file");
}

static bool read_section(const qfile *file, const char *name, buffer *out, qerror *err) {
    const section *found = find_section(file, name);
    if (!found) return fail(err, "the section \"%s\" is missing", name);
    const qm_section *entry = &found->entry;
    const uint8_t *stored = file->mapping + found->offset;
    if (qm_checksum(stored, entry->stored_bytes) != entry->checksum ||
        ZSTD_decompress(buffer_extend(out, entry->bytes), entry->bytes, stored, entry->stored_bytes) != entry->bytes)
        return fail(err, "the section \"%s\" is damaged; " GET_ANOTHER, name);
    return true;
}

static cJSON *read_json(const qfile *file, const char *name, size_t most_tensors, qerror *err) {
    buffer text = {0};
    cJSON *value = NULL;
    if (read_section(file, name, &text, err)) {
        value = json_parse_tensors(text.data, text.size, most_tensors, err);
        if (!value) error_add_context(err, "section \"%s\"", name);
    }
    buffer_free(&text);
    return value;
}

static bool read_index(qfile *file, qerror *err) {
    file->index = read_json(file, SECTION_INDEX, MAX_TENSORS, err);
    if (!file->index) return false;
    if (!cJSON_IsArray(file->index)) return fail(err, "the index must be a list");
    file->tensors = must_alloc((size_t)cJSON_GetArraySize(file->index), sizeof *file->tensors);
    size_t count = 0;
    uint64_t offset = sizeof(qm_header);
    const cJSON *entry;
    cJSON_ArrayForEach(entry, file->index) {
        qtensor *tensor = &file->tensors[count++];
        if (!tensor_from_json(entry, tensor, err)) return fail_in(err, "index");
        if (tensor->bytes > data_end(file) - offset) return fail(err, "tensor %s runs past the data", tensor->name);
        tensor->offset = offset;
        offset += tensor->bytes;
    }
    if (offset != data_end(file)) return fail(err, "the tensors do not fill their part of the file");
    const char *duplicate = name_index_build(&file->by_name, file->tensors, count, sizeof *file->tensors);
    return !duplicate || fail(err, "the index lists %s twice", duplicate);
}

static uint64_t chunk_start(const qfile *file, size_t chunk) {
    return chunk ? file->chunks[chunk - 1].end : sizeof(qm_header);
}

static bool read_chunks(qfile *file, qerror *err) {
    if (!read_section(file, SECTION_CHUNKS, &file->chunk_table, err)) return false;
    file->chunks = (const void *)file->chunk_table.data;
    file->chunk_count = file->chunk_table.size / sizeof(qm_chunk);
    file->chunk_is_checked = must_alloc(file->chunk_count, sizeof *file->chunk_is_checked);
    for (size_t i = 0; i < file->chunk_count; i++)
        if (file->chunks[i].end <= chunk_start(file, i) ||
            file->chunks[i].end - chunk_start(file, i) > QM_MAX_CHUNK_BYTES)
            return fail(err, "chunk %zu is empty or longer than 1 MiB", i);
    if (file->chunk_table.size % sizeof(qm_chunk) || chunk_start(file, file->chunk_count) != data_end(file))
        return fail(err, "the chunks do not cover the tensors");
    return true;
}

static bool map_input(qfile *file, qerror *err) {
    file->mapping = mapping_open(&file->input, file->input.size, err);
    if (file->mapping) madvise(file->mapping, file->input.size, MADV_HUGEPAGE); /* for what is not cached yet */
    return file->mapping;
}

qfile *qfile_open(const char *path, qerror *err) {
    qfile *file = must_alloc(1, sizeof *file);
    if (input_open(&file->input, path, err)) {
        if (read_header(file, err) && map_input(file, err) && read_directory(file, err) && read_index(file, err) &&
            read_chunks(file, err))
            return file;
        error_add_context(err, "%s", path);
    }
    qfile_close(file);
    return NULL;
}

qfile *qfile_over_memory(const char *name, uint8_t *bytes) {
    qfile *file = must_alloc(1, sizeof *file);
    file->input = (input_file){.path = must_format("%s", name), .descriptor = -1};
    file->mapping = bytes;
    return file;
}

void qfile_close(qfile *file) {
    if (!file) return;
    if (file->mapping && file->input.size) mapping_close(file->mapping);
    input_close(&file->input);
    free(file->sections);
    cJSON_Delete(file->index);
    free(file->tensors);
    name_index_free(&file->by_name);
    buffer_free(&file->chunk_table);
    free(file->chunk_is_checked);
    free(file);
}

const char *qfile_path(const qfile *file) {
    return file->input.path;
}

uint64_t qfile_bytes(const qfile *file) {
    return file->input.size;
}

const qtensor *qfile_tensors(const qfile *file, size_t *count) {
    *count = file->by_name.count;
    return file->tensors;
}

const qtensor *qfile_find_tensor(const qfile *file, const char *name) {
    return name_index_find(&file->by_name, name);
}

const uint8_t *qfile_data(const qfile *file, uint64_t offset) {
    return file->mapping + offset;
}

static size_t chunk_holding(const qfile *file, uint64_t offset) {
    size_t low = 0, high = file->chunk_count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (file->chunks[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool chunk_is_whole(const qfile *file, size_t chunk) {
    if (atomic_load_explicit(&file->chunk_is_checked[chunk], memory_order_relaxed)) return true;
    uint64_t start = chunk_start(file, chunk);
    bool whole = qm_checksum(file->mapping + start, file->chunks[chunk].end - start) == file->chunks[chunk].checksum;
    atomic_store_explicit(&file->chunk_is_checked[chunk], whole, memory_order_relaxed);
    return whole;
}

typedef struct {
    size_t first, end;
} chunk_range;

static chunk_range unchecked_chunks(const qfile *file, uint64_t offset, uint64_t bytes) {
    if (!bytes || !file->chunk_count) return (chunk_range){0};
    assert(offset >= sizeof(qm_header) && offset + bytes <= data_end(file));
    chunk_range chunks = {chunk_holding(file, offset), chunk_holding(file, offset + bytes - 1) + 1};
    while (chunks.first < chunks.end &&
           atomic_load_explicit(&file->chunk_is_checked[chunks.first], memory_order_relaxed))
        chunks.first++;
    return chunks;
}

bool qfile_is_checked(const qfile *file, uint64_t offset, uint64_t bytes) {
    chunk_range chunks = unchecked_chunks(file, offset, bytes);
    return chunks.first == chunks.end;
}

bool qfile_check(const qfile *file, uint64_t offset, uint64_t bytes, qerror *err) {
    chunk_range chunks = unchecked_chunks(file, offset, bytes);
    if (chunks.first == chunks.end) return true;
    size_t damaged = chunks.end;
#pragma omp parallel for schedule(dynamic) reduction(min : damaged) if (chunks.end - chunks.first > 1)
    for (size_t chunk = chunks.first; chunk < chunks.end; chunk++)
        if (!chunk_is_whole(file, chunk)) damaged = MIN_OF(damaged, chunk);
    if (damaged == chunks.end) return true;

    const qtensor *tensor = file->tensors;
    while (tensor->offset + tensor->bytes <= chunk_start(file, damaged))
        tensor++;
    return fail(err, "%s: tensor %s is damaged (bytes %" PRIu64 " to %" PRIu64 " fail their checksum); " GET_ANOTHER,
                qfile_path(file), tensor->name, chunk_start(file, damaged), file->chunks[damaged].end);
}

bool qfile_check_unchanged(const qfile *file, qerror *err) {
    return file->input.descriptor < 0 || input_check_unchanged(&file->input, err);
}

bool qfile_read_floats(const qfile *file, const qtensor *tensor, float *values, qerror *err) {
    assert(!tensor->is_matrix && tensor->type->is_float);
    if (!qfile_check(file, tensor->offset, tensor->bytes, err)) return false;
    dtype_to_floats(tensor->type, qfile_data(file, tensor->offset), tensor->shape.elements, values);
    return true;
}

const char *qfile_section_name(const qfile *file, size_t index) {
    return index < file->header.section_count ? file->sections[index].entry.name : NULL;
}

bool qfile_has_section(const qfile *file, const char *name) {
    return find_section(file, name) != NULL;
}

bool qfile_read_section(const qfile *file, const char *name, buffer *out, qerror *err) {
    return read_section(file, name, out, err) || fail_in(err, "%s", qfile_path(file));
}

cJSON *qfile_read_json(const qfile *file, const char *name, qerror *err) {
    cJSON *value = read_json(file, name, 0, err);
    if (!value) error_add_context(err, "%s", qfile_path(file));
    return value;
}

bool qfile_read_architecture(const qfile *file, buffer *out, qerror *err) {
    cJSON *provenance = qfile_read_json(file, SECTION_PROVENANCE, err);
    if (!provenance) return false;
    const char *architecture = json_text(provenance, "architecture");
    buffer_append_text(out, architecture ? architecture : "unknown");
    cJSON_Delete(provenance);
    return true;
}
