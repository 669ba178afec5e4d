#include "common/file.h"

#include "common/memory.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STREAM_STEP_BYTES = 1 << 16 };

bool input_open(input_file *file, const char *path, qerror *err) {
    /* O_NONBLOCK: opening a FIFO would otherwise wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail(err, "%s: %s", path, strerror(errno));
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        close(descriptor);
        return fail(err, "%s: expected a file, found %s", path, path_is_folder(path) ? "a folder" : "a pipe or device");
    }
    *file = (input_file){must_format("%s", path), descriptor, (uint64_t)status.st_size, status.st_mtim};
    return true;
}

bool input_read(const input_file *file, uint64_t offset, void *bytes, size_t size, qerror *err) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->descriptor, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (got == 0) return fail(err, "%s: the file was cut short while it was being read", file->path);
        if (got < 0) return fail(err, "%s: %s", file->path, strerror(errno));
        done += (size_t)got;
    }
    return true;
}

bool input_check_unchanged(const input_file *file, qerror *err) {
    struct stat now;
    if (fstat(file->descriptor, &now) != 0) return fail(err, "%s: %s", file->path, strerror(errno));
    return ((uint64_t)now.st_size == file->size && now.st_mtim.tv_sec == file->modified.tv_sec &&
            now.st_mtim.tv_nsec == file->modified.tv_nsec) ||
           fail(err, "%s: the file was %s while in use; start again when it is whole", file->path,
                (uint64_t)now.st_size < file->size ? "cut short" : "changed");
}

void input_append_stamp(const input_file *file, buffer *out) {
    struct stat status = {0};
    fstat(file->descriptor, &status);
    buffer_append(out, &status.st_size, sizeof status.st_size);
    buffer_append(out, &status.st_mtim, sizeof status.st_mtim);
    buffer_append(out, &status.st_ctim, sizeof status.st_ctim);
}

void input_close(input_file *file) {
    if (!file->path) return;
    close(file->descriptor);
    free(file->path);
    *file = (input_file){0};
}

bool stream_read_all(int descriptor, const char *name, size_t limit, buffer *out, qerror *err) {
    struct stat status;
    size_t known = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) ? (size_t)status.st_size : 0;
    if (known <= limit)
        out->data = must_reserve(out->data, &out->capacity, out->size + known + STREAM_STEP_BYTES + 1, 1);
    for (size_t start = out->size; MAX_OF(out->size - start, known) <= limit;) {
        size_t before = out->size;
        ssize_t got = read(descriptor, buffer_extend(out, STREAM_STEP_BYTES), STREAM_STEP_BYTES);
        buffer_truncate(out, before + (size_t)MAX_OF(got, 0));
        if (got == 0) return true;
        if (got < 0) return fail(err, "%s: %s", name, strerror(errno));
    }
    return fail(err, "%s: larger than the limit of %s", name, text_of_bytes(limit).text);
}

bool file_read_all(const char *path, size_t limit, buffer *out, qerror *err) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail(err, "%s: %s", path, strerror(errno));
    bool ok = stream_read_all(descriptor, path, limit, out, err);
    close(descriptor);
    return ok;
}

double reported_number(const char *path, const char *label, int index) {
    buffer text = {0};
    qerror missing;
    double number = NAN;
    char *start = file_read_all(path, MAX_REPORT_BYTES, &text, &missing) ? strstr(text.data, label) : NULL, *end;
    if (start) start += strlen(label);
    for (int i = 0; start && i <= index; i++, start = end) {
        number = strtod(start, &end);
        if (end == start) number = NAN;
    }
    buffer_free(&text);
    return number;
}

bool path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

bool path_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool path_is_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}
