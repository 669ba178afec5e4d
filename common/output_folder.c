#include "common/output_folder.h"

#include "common/litter.h"
#include "common/output.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define STAGING_NAME ".qpack.partial"

static bool is_content(const char *name) {
    return strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && strcmp(name, STAGING_NAME) != 0;
}

static bool is_empty(const char *path) {
    DIR *listing = opendir(path);
    bool has_content = !listing;
    for (const struct dirent *entry; !has_content && (entry = readdir(listing));)
        has_content = is_content(entry->d_name);
    if (listing) closedir(listing);
    return !has_content;
}

static void remove_staging(const output_folder *folder) {
    int descriptor = open(folder->staging, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(descriptor, entry->d_name, 0);
    closedir(listing);
    rmdir(folder->staging);
}

bool output_folder_open(output_folder *folder, const char *path, qerror *err) {
    *folder = (output_folder){.is_new = mkdir(path, 0777) == 0};
    if (!folder->is_new && errno != EEXIST) return fail_to_write(path, err);
    folder->descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->descriptor < 0) return fail_to_write(path, err);
    bool is_ours = output_lock(folder->descriptor);
    if (!is_ours || !is_empty(path)) {
        close(folder->descriptor);
        return fail(err, "cannot write %s: %s", path,
                    is_ours ? "it is not empty; name a new folder" : "another process is writing it");
    }
    folder->path = arena_format(&folder->memory, "%s", path);
    folder->staging = arena_format(&folder->memory, "%s/" STAGING_NAME, path);
    if (folder->is_new) litter_add(folder->path);
    remove_staging(folder);
    litter_add(folder->staging);
    return mkdir(folder->staging, 0777) == 0 || fail_to_write(path, err);
}

static const char *inside(output_folder *folder, const char *parent, size_t index) {
    return arena_format(&folder->memory, "%s/%s", parent, folder->names[index]);
}

const char *output_folder_add(output_folder *folder, const char *name) {
    folder->names = must_reserve(folder->names, &folder->capacity, folder->count + 1, sizeof *folder->names);
    folder->names[folder->count++] = arena_format(&folder->memory, "%s", name);
    const char *staged = inside(folder, folder->staging, folder->count - 1);
    litter_add(staged);
    return staged;
}

bool output_folder_commit(output_folder *folder, const char *last, qerror *err) {
    for (int is_last = false; is_last <= true; is_last++)
        for (size_t i = 0; i < folder->count; i++)
            if ((strcmp(folder->names[i], last) == 0) == is_last &&
                rename(inside(folder, folder->staging, i), inside(folder, folder->path, i)) != 0)
                return fail_to_write(folder->path, err);
    fsync(folder->descriptor);
    return true;
}

void output_folder_close(output_folder *folder) {
    if (!folder->path) return;
    remove_staging(folder);
    if (folder->is_new) rmdir(folder->path); /* unless it has its files */
    for (size_t i = 0; i < folder->count; i++)
        litter_forget(inside(folder, folder->staging, i));
    litter_forget(folder->staging);
    litter_forget(folder->path);
    close(folder->descriptor);
    free(folder->names);
    arena_free(&folder->memory);
    *folder = (output_folder){0};
}
