#include "common/wrong_file.h"

#include "common/file.h"
#include "common/memory.h"
#include "common/text.h"

#include <string.h>
#include <strings.h>

#define AGAIN "; download it again"
#define PACKED "; unpack it first"

typedef struct {
    char bytes[TELLING_BYTES + 1]; /* padded with NULs */
} file_start;

static file_start start_of(const void *start, size_t size) {
    file_start copy = {};
    if (size) memcpy(copy.bytes, start, MIN_OF(size, TELLING_BYTES));
    return copy;
}

bool is_web_page(const void *start, size_t size) {
    static const char *const openings[] = {"<!doctype html", "<html", "<?xml"};
    const file_start copy = start_of(start, size);
    const char *text = copy.bytes + text_bom_bytes(copy.bytes, size);
    text += strspn(text, " \t\r\n");
    for (size_t i = 0; i < COUNT_OF(openings); i++)
        if (strncasecmp(text, openings[i], strlen(openings[i])) == 0) return true;
    return false;
}

/* What curl saves when the Hub, or another server, refuses. */
static bool is_refusal(const char *text, size_t size) {
    static const char *const openings[] = {"Entry not found",  "Repository not found", "Invalid username or password",
                                           "Access to model ", "Found. Redirecting",   "Temporary Redirect",
                                           "404: Not Found",   "{\"error\":"};
    for (size_t i = 0; size < TELLING_BYTES && i < COUNT_OF(openings); i++)
        if (text_starts_with(text, openings[i])) return true;
    return false;
}

/* Its header's length, which takes four bytes of eight at most, and then that header. */
static bool is_safetensors(const char *bytes) {
    return memcmp(bytes + 4, "\0\0\0\0{", 5) == 0;
}

static const char *kind_of(const char *bytes, size_t size) {
    static const struct {
        const char *magic, *kind;
    } kinds[] = {
        {"version https://git-lfs", "a Git LFS pointer; run git lfs pull"},
        {"/annex/objects/", "a git-annex pointer; run git annex get"},
        {"GGUF\2", "a GGUF file; qpack starts from the original checkpoint"},
        {"GGUF\3", "a GGUF file; qpack starts from the original checkpoint"},
        {"\x89QM", "a .qm file, which qrun runs and qinfo --export turns back into a checkpoint"},
        {"PK\3\4", "a zip or PyTorch file"},
        {"PAR1\x15", "a Parquet file"},
        {"\x1f\x8b\x08", "a gzip file" PACKED},
        {"\x28\xb5\x2f\xfd", "a zstd file" PACKED},
    };
    if (!size) return "an empty file; download or write it again";
    if (memcmp(bytes, (file_start){}.bytes, TELLING_BYTES) == 0) return "only zeros, as in an unfinished file" AGAIN;
    if (is_web_page(bytes, size)) return "a web page; download the file itself, not the page that shows it";
    if (is_refusal(bytes, size)) return "a server's error message; check the address and your access, and try again";
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (text_starts_with(bytes, kinds[i].magic)) return kinds[i].kind;
    return is_safetensors(bytes) ? "a safetensors file, which qpack packs" : NULL;
}

bool check_file_kind(const void *start, size_t size, const char *expected, qerror *err) {
    const file_start copy = start_of(start, size);
    const char *kind = kind_of(copy.bytes, size);
    return !kind || fail(err, "expected %s, found %s", expected, kind);
}

bool file_read_expected(const char *path, const char *expected, size_t limit, buffer *out, qerror *err) {
    return file_read_all(path, limit, out, err) &&
           (check_file_kind(out->data, out->size, expected, err) || fail_in(err, "%s", path));
}
