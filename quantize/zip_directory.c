#include "quantize/zip_directory.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <zip.h>

/* libzip has no call for an entry's offset. It reads no further than it is asked to, so after the entry's first byte
 * its stream stands just behind that. (minizip has such a call, but Debian 12's misreads files over 4 GB.) */
static bool find_offset(zip_t *zip, FILE *stream, size_t index, uint64_t *offset) {
    zip_file_t *entry = zip_fopen_index(zip, index, 0);
    if (!entry) return false;
    char first;
    bool ok = zip_fread(entry, &first, 1) == 1;
    *offset = (uint64_t)ftello(stream) - 1;
    zip_fclose(entry);
    return ok;
}

static bool read_entry(zip_t *zip, FILE *stream, size_t index, arena *memory, zip_entry *entry) {
    zip_stat_t facts;
    if (zip_stat_index(zip, index, ZIP_FL_ENC_RAW, &facts) != 0) return false;
    *entry = (zip_entry){arena_format(memory, "%s", facts.name), .bytes = facts.comp_size,
                         .is_plain = facts.comp_method == ZIP_CM_STORE && facts.encryption_method == ZIP_EM_NONE};
    return !entry->is_plain || !entry->bytes || find_offset(zip, stream, index, &entry->offset);
}

/* Takes over the stream. */
static zip_t *open_zip(FILE *stream) {
    zip_source_t *source = zip_source_filep_create(stream, 0, -1, NULL);
    zip_t *zip = zip_open_from_source(must(source), ZIP_RDONLY, NULL);
    if (!zip) zip_source_free(source);
    return zip;
}

bool zip_directory_read(const input_file *file, arena *memory, zip_entry **entries, size_t *count, qerror *err) {
    FILE *stream = fopen(file->path, "rbe");
    if (!stream) return fail(err, "%s", strerror(errno));
    zip_t *zip = open_zip(stream);
    // NOLINTNEXTLINE(clang-analyzer-unix.Stream): libzip closes it
    if (!zip) return fail(err, "the zip file is damaged or was cut short; download it again");
    *count = (size_t)zip_get_num_entries(zip, 0);
    *entries = arena_alloc(memory, *count, sizeof **entries);
    bool ok = true;
    for (size_t i = 0; ok && i < *count; i++) {
        zip_entry *entry = &(*entries)[i];
        ok = read_entry(zip, stream, i, memory, entry) && entry->offset <= file->size &&
             entry->bytes <= file->size - entry->offset;
    }
    zip_discard(zip);
    return ok || fail(err, "an entry of the zip file is damaged; download it again");
}
