#include "tests/support/scratch.h"

#include "common/file.h"
#include "common/memory.h"
#include "tests/support/check.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>

static arena paths;
static char *root;

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

void remove_tree(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void remove_root(void) {
    remove_tree(root);
    arena_free(&paths);
}

const char *scratch_path(const char *format, ...) {
    if (!root) {
        root = arena_format(&paths, "%s/qpack-test-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir);
        assert_non_null(mkdtemp(root));
        atexit(remove_root);
    }
    char name[256];
    va_list args;
    va_start(args, format);
    vsnprintf(name, sizeof name, format, args);
    va_end(args);
    return arena_format(&paths, "%s/%s", root, name);
}

const char *write_file(const char *path, const void *bytes, size_t size) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(arena_format(&paths, "%.*s", (int)(slash - path), path), 0777);
    FILE *file = fopen(path, "wb");
    assert_that(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0, "cannot write %s", path);
    return path;
}

const char *write_text(const char *path, const char *text) {
    return write_file(path, text, strlen(text));
}

buffer read_file(const char *path) {
    buffer bytes = {0};
    qerror err;
    assert_ok(file_read_all(path, SIZE_MAX, &bytes, &err));
    return bytes;
}

void flip_bit(const char *path, size_t byte, unsigned bit) {
    buffer bytes = read_file(path);
    assert_that(byte < bytes.size, "%s has no byte %zu", path, byte);
    bytes.data[byte] = (char)(bytes.data[byte] ^ 1 << bit);
    write_file(path, bytes.data, bytes.size);
    buffer_free(&bytes);
}
