#include "common/output.h"

#include "common/litter.h"
#include "common/memory.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define PARTIAL_SUFFIX ".partial"

enum { WRITEBACK_BYTES = 8 << 20 };

bool fail_to_write(const char *path, qerror *err) {
    return fail(err, "cannot write %s: %s", path, strerror(errno));
}

bool output_lock(int descriptor) {
    return flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

/* The name is checked after locking because the lock's last holder may just have renamed the file. */
static bool lock_partial(int descriptor, const char *partial_path) {
    struct stat locked, named;
    return output_lock(descriptor) && fstat(descriptor, &locked) == 0 && stat(partial_path, &named) == 0 &&
           locked.st_ino == named.st_ino;
}

bool output_check_spares(const char *path, const char *input, qerror *err) {
    if (!path || !input) return true;
    char *partial_path = must_format("%s" PARTIAL_SUFFIX, path);
    bool spares = !path_is_same_file(path, input) && !path_is_same_file(partial_path, input);
    free(partial_path);
    return spares || fail(err, "writing %s would overwrite the input %s; name another file", path, input);
}

bool fail_to_replace(const char *path, const char *kind, qerror *err) {
    return fail(err, "%s exists and is not %s; choose another name, or remove it first", path, kind);
}

bool output_check_kind(const char *path, const void *magic, size_t size, const char *kind, qerror *err) {
    input_file old = {0};
    char *found = must_alloc(size, 1);
    qerror absent;
    bool is_other = input_open(&old, path, &absent) && old.size &&
                    (!input_read(&old, 0, found, size, &absent) || memcmp(found, magic, size) != 0);
    input_close(&old);
    free(found);
    return !is_other || fail_to_replace(path, kind, err);
}

bool output_reserve(const output_file *file, uint64_t bytes, qerror *err) {
    struct stat status;
    struct statvfs disk;
    if (fstat(file->descriptor, &status) != 0 || fstatvfs(file->descriptor, &disk) != 0)
        return fail_to_write(file->path, err);
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize + (uint64_t)status.st_blocks * S_BLKSIZE;
    return available >= bytes || !disk.f_blocks ||
           fail(err, "cannot write %s: it needs %s, and the disk has %s free", file->path, text_of_bytes(bytes).text,
                text_of_bytes(available).text);
}

void output_allocate(const output_file *file, uint64_t bytes) {
    fallocate(file->descriptor, 0, 0, (off_t)bytes);
}

bool output_truncate(const output_file *file, uint64_t bytes, qerror *err) {
    return ftruncate(file->descriptor, (off_t)bytes) == 0 || fail_to_write(file->path, err);
}

void output_keep_if_stopped(const output_file *file, bool keep) {
    (keep ? litter_forget : litter_add)(file->partial_path);
}

input_file output_as_input(const output_file *file) {
    return (input_file){.path = file->partial_path, .descriptor = file->descriptor};
}

uint8_t *output_map(const output_file *file, uint64_t bytes, qerror *err) {
    errno = posix_fallocate(file->descriptor, 0, (off_t)bytes); /* or a full disk would show as SIGBUS */
    void *mapping = errno ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file->descriptor, 0);
    if (mapping != MAP_FAILED) return mapping;
    fail_to_write(file->path, err);
    return NULL;
}

bool output_reopen(output_file *file, const char *path, qerror *err) {
    struct stat old;
    bool is_replacement = stat(path, &old) == 0;
    if (is_replacement && !S_ISREG(old.st_mode))
        return fail(err, "cannot write %s: it is %s; name a file", path,
                    S_ISDIR(old.st_mode) ? "a folder" : "a device");
    char *partial_path = must_format("%s" PARTIAL_SUFFIX, path);
    int descriptor = open(partial_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0 || !lock_partial(descriptor, partial_path)) {
        if (descriptor < 0)
            fail_to_write(path, err);
        else {
            error_set(err, "cannot write %s: another process is writing it", path);
            close(descriptor);
        }
        free(partial_path);
        return false;
    }
    *file = (output_file){must_format("%s", path), partial_path, descriptor};
    signal(SIGXFSZ, SIG_IGN); /* a file size limit then fails the write, with a message */
    if (is_replacement) fchmod(descriptor, (old.st_mode & 0777) | S_IWUSR); /* a private file stays private */
    return true;
}

bool output_open(output_file *file, const char *path, uint64_t expected_bytes, qerror *err) {
    if (!output_reopen(file, path, err)) return false;
    output_keep_if_stopped(file, false);
    if (output_truncate(file, 0, err) && output_reserve(file, expected_bytes, err)) return true;
    output_discard(file);
    return false;
}

bool output_write(const output_file *file, uint64_t offset, const void *bytes, size_t size, qerror *err) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(file->descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (written < 0) return fail_to_write(file->path, err);
        done += (size_t)written;
    }
    /* The disk then works while we do, and the final sync has little left. Other threads may still be filling the
     * window that this write ends, so the one before it goes. Any failure shows again in that sync. */
    uint64_t window = (offset + size) / WRITEBACK_BYTES;
    if (window > 1 && window > offset / WRITEBACK_BYTES)
        sync_file_range(file->descriptor, 0, (off_t)((window - 1) * WRITEBACK_BYTES), SYNC_FILE_RANGE_WRITE);
    return true;
}

void output_suspend(output_file *file) {
    output_keep_if_stopped(file, true);
    close(file->descriptor);
    free(file->path);
    free(file->partial_path);
    *file = (output_file){0};
}

/* Makes the rename last. The file is whole either way, so a folder that cannot be synced is no failure. */
static void sync_folder_of(char *path) {
    int descriptor = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return;
    fsync(descriptor);
    close(descriptor);
}

bool output_commit(output_file *file, qerror *err) {
    if (fsync(file->descriptor) != 0 || rename(file->partial_path, file->path) != 0)
        return fail_to_write(file->path, err);
    sync_folder_of(file->path);
    output_suspend(file);
    return true;
}

void output_discard(output_file *file) {
    if (!file->path) return;
    unlink(file->partial_path);
    output_suspend(file);
}

bool output_whole_file(const char *path, const void *bytes, size_t size, qerror *err) {
    output_file file = {0};
    bool ok =
        output_open(&file, path, size, err) && output_write(&file, 0, bytes, size, err) && output_commit(&file, err);
    output_discard(&file);
    return ok;
}
