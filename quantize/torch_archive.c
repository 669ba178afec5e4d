#include "quantize/torch_archive.h"

#include "common/mapping.h"
#include "common/text.h"
#include "quantize/torch_names.h"
#include "quantize/zip_directory.h"

#include <stdckdint.h>
#include <string.h>

#define ZIP_MAGIC "PK\3\4"
#define OLDER_MAGIC_NUMBER "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
#define BIG_ENDIAN_ADVICE "it was saved on a big-endian machine; load it in PyTorch on a little-endian one and save it"

enum { OLDER_VERSION = 1001 };

bool torch_has_magic(const char start[TORCH_MAGIC_BYTES]) {
    /* The older format opens with its magic number, pickled with protocol 2, 3, 4 or 5. */
    static const char *const magics[] = {ZIP_MAGIC, "\x80\x02\x8a\x0a", "\x80\x03\x8a\x0a", "\x80\x04\x95\x0d",
                                         "\x80\x05\x95\x0d"};
    for (size_t i = 0; i < COUNT_OF(magics); i++)
        if (memcmp(start, magics[i], TORCH_MAGIC_BYTES) == 0) return true;
    return false;
}

/* All but the offset. Only releases before 0.4 filled in the id's last field, a view of another storage. */
static bool describe_storage(const pickle_value *reference, torch_storage *storage, qerror *err) {
    enum { TAG, CLASS, KEY, DEVICE, ELEMENTS, VIEW };
    const char *tag = pickle_name(pickle_item(reference, TAG));
    const pickle_value *storage_class = pickle_item(reference, CLASS), *view = pickle_item(reference, VIEW);
    uint64_t elements;
    *storage = (torch_storage){.key = pickle_name(pickle_item(reference, KEY))};
    if (pickle_is(storage_class, PICKLE_GLOBAL)) storage->type = torch_element_type(storage_class->text);
    return (pickle_is(reference, PICKLE_REFERENCE) && tag && strcmp(tag, "storage") == 0 && storage->key &&
            storage->type && pickle_get_count(pickle_item(reference, ELEMENTS), &elements) &&
            !ckd_mul(&storage->bytes, elements, storage->type->bytes) && (!view || view->kind == PICKLE_NONE)) ||
           fail(err, "the pickle describes a storage wrongly; download the file again");
}

/* Tensors that share a storage each add it. A look-up always finds the same one of those. */
static bool index_storages(torch_archive *archive, qerror *err) {
    const pickle_value *references = &archive->object.references;
    torch_storage *storages = arena_alloc(&archive->memory, references->count, sizeof *storages);
    for (size_t i = 0; i < references->count; i++)
        if (!describe_storage(references->items[i], &storages[i], err)) return false;
    name_index_build(&archive->storages, storages, references->count, sizeof *storages);
    return true;
}

/* The zip format. */

typedef struct {
    torch_archive *archive;
    const input_file *file;
    name_index entries; /* by their names below the one top folder, which may have any name */
    qerror *err;
} zip_reader;

static const zip_entry *need_entry(zip_reader *zip, const char *name) {
    const zip_entry *entry = name_index_find(&zip->entries, name);
    if (!entry)
        error_set(zip->err, "the zip file lacks %s; expected a file that torch.save() wrote", name);
    else if (!entry->is_plain)
        error_set(zip->err, "its entry %s is compressed or encrypted; load the file in PyTorch and save it again",
                  name);
    return entry && entry->is_plain ? entry : NULL;
}

static const char *read_entry(zip_reader *zip, const char *name, size_t *size) {
    const zip_entry *entry = need_entry(zip, name);
    if (!entry) return NULL;
    *size = MIN_OF(entry->bytes, PICKLE_MAX_BYTES);
    char *bytes = arena_alloc(&zip->archive->memory, *size + 1, 1);
    return input_read(zip->file, entry->offset, bytes, *size, zip->err) ? bytes : NULL;
}

/* Files from before PyTorch 2.1 do not say, and are taken as little-endian, as PyTorch takes them. */
static bool check_byte_order(zip_reader *zip) {
    if (!name_index_find(&zip->entries, "byteorder")) return true;
    size_t size;
    const char *order = read_entry(zip, "byteorder", &size);
    if (!order) return false;
    if (strcmp(order, "big") == 0) return fail(zip->err, BIG_ENDIAN_ADVICE);
    return strcmp(order, "little") == 0 || fail(zip->err, "its entry byteorder is damaged; download the file again");
}

static bool place_zipped_storages(zip_reader *zip) {
    const name_index *storages = &zip->archive->storages;
    for (size_t i = 0; i < storages->count; i++) {
        torch_storage *storage = (torch_storage *)storages->sorted[i];
        const zip_entry *entry = need_entry(zip, arena_format(&zip->archive->memory, "data/%s", storage->key));
        if (!entry) return false;
        if (entry->bytes < storage->bytes)
            return fail(zip->err, "its entry %s is shorter than the pickle says; download the file again", entry->name);
        storage->offset = entry->offset;
    }
    return true;
}

static bool read_zip_entries(zip_reader *zip) {
    torch_archive *archive = zip->archive;
    size_t size;
    const char *bytes = read_entry(zip, "data.pkl", &size);
    return bytes && check_byte_order(zip) &&
           pickle_parse(&archive->object, bytes, size, torch_admit_global, &archive->memory, zip->err) &&
           index_storages(archive, zip->err) && place_zipped_storages(zip);
}

static bool open_zip(torch_archive *archive, const input_file *file, qerror *err) {
    zip_entry *entries;
    size_t count;
    if (!zip_directory_read(file, &archive->memory, &entries, &count, err)) return false;
    for (size_t i = 0; i < count; i++) {
        const char *slash = strchr(entries[i].name, '/');
        if (slash) entries[i].name = slash + 1;
    }
    zip_reader zip = {archive, file, .err = err};
    const char *duplicate = name_index_build(&zip.entries, entries, count, sizeof *entries);
    bool ok = duplicate ? fail(err, "the zip file has %s twice; expected a file that torch.save() wrote", duplicate)
                        : read_zip_entries(&zip);
    name_index_free(&zip.entries);
    return ok;
}

/* The older format: five pickles, then each storage as a 64-bit count of elements and the elements. */

enum { MAGIC_PICKLE, VERSION_PICKLE, MACHINE_PICKLE, OBJECT_PICKLE, KEYS_PICKLE, OLDER_PICKLES };

/* Where a pickle ends shows only in parsing it. Of a mapping, just the pages up to there are read. */
static bool parse_leading_pickles(const input_file *file, arena *memory, pickle pickles[OLDER_PICKLES], uint64_t *end,
                                  qerror *err) {
    size_t size = MIN_OF(file->size, (uint64_t)OLDER_PICKLES * PICKLE_MAX_BYTES);
    uint8_t *bytes = mapping_open(file, size, err);
    if (!bytes) return false;
    bool ok = true;
    *end = 0;
    for (size_t i = 0; ok && i < OLDER_PICKLES; *end += pickles[i++].bytes)
        ok = pickle_parse(&pickles[i], bytes + *end, size - *end, torch_admit_global, memory, err);
    mapping_close(bytes);
    return ok;
}

static bool check_older_header(const pickle pickles[OLDER_PICKLES], qerror *err) {
    const pickle_value *magic = pickles[MAGIC_PICKLE].root;
    const pickle_value *is_little = pickle_member(pickles[MACHINE_PICKLE].root, "little_endian");
    uint64_t version;
    if (magic->kind != PICKLE_BYTES || strcmp(magic->text, OLDER_MAGIC_NUMBER) != 0 ||
        !pickle_get_count(pickles[VERSION_PICKLE].root, &version) || version != OLDER_VERSION ||
        !pickle_is(is_little, PICKLE_BOOL) || pickles[KEYS_PICKLE].root->kind != PICKLE_LIST)
        return fail(err, "it is damaged, or a pickle that torch.save() did not write");
    return is_little->integer || fail(err, BIG_ENDIAN_ADVICE);
}

static bool place_trailing_storages(torch_archive *archive, const input_file *file, const pickle_value *keys,
                                    uint64_t offset, qerror *err) {
    for (size_t i = 0; i < keys->count; i++) {
        const char *key = pickle_name(keys->items[i]);
        torch_storage *storage = key ? name_index_find(&archive->storages, key) : NULL;
        if (!storage) return fail(err, "its list of storages is damaged; download the file again");
        uint64_t elements;
        if (file->size - offset < sizeof elements || file->size - offset - sizeof elements < storage->bytes)
            return fail(err, "the file was cut short; download it again");
        if (!input_read(file, offset, &elements, sizeof elements, err)) return false;
        if (elements != storage->bytes / storage->type->bytes)
            return fail(err, "the storage %s has another size than the pickle says; download the file again", key);
        storage->offset = offset + sizeof elements;
        offset = storage->offset + storage->bytes;
    }
    return true;
}

static bool open_older(torch_archive *archive, const input_file *file, qerror *err) {
    pickle pickles[OLDER_PICKLES];
    uint64_t end;
    if (!parse_leading_pickles(file, &archive->memory, pickles, &end, err) || !check_older_header(pickles, err))
        return false;
    archive->object = pickles[OBJECT_PICKLE];
    return index_storages(archive, err) && place_trailing_storages(archive, file, pickles[KEYS_PICKLE].root, end, err);
}

bool torch_archive_open(torch_archive *archive, const input_file *file, qerror *err) {
    *archive = (torch_archive){0};
    char start[TORCH_MAGIC_BYTES];
    if (!input_read(file, 0, start, sizeof start, err)) return false;
    return memcmp(start, ZIP_MAGIC, sizeof start) == 0 ? open_zip(archive, file, err) : open_older(archive, file, err);
}

void torch_archive_close(torch_archive *archive) {
    name_index_free(&archive->storages);
    arena_free(&archive->memory);
}

bool torch_archive_find(const torch_archive *archive, const pickle_value *reference, torch_storage *storage,
                        qerror *err) {
    if (!describe_storage(reference, storage, err)) return false;
    const torch_storage *placed = name_index_find(&archive->storages, storage->key);
    if (storage->bytes > placed->bytes || (storage->bytes && !placed->offset))
        return fail(err, "its storage %s is missing; download the file again", storage->key);
    storage->offset = placed->offset;
    return true;
}
