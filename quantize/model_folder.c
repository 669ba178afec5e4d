#include "quantize/model_folder.h"

#include "common/file.h"
#include "common/memory.h"
#include "common/text.h"
#include "format/sidecar.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

bool model_folder_holds_name(const char *name) {
    return name[0] != '/' && !text_starts_with(name, "../") && !strstr(name, "/../");
}

/* What is left of `target`, from a slash on, below the folders that it shares with `folder`. */
static const char *unshared_part(const char *folder, const char *target) {
    const char *part = target;
    for (size_t i = 0; i == 0 || (folder[i - 1] && folder[i - 1] == target[i - 1]); i++)
        if (target[i] == '/' && (folder[i] == '/' || !folder[i])) part = target + i;
    return part;
}

/* The Hugging Face cache and git-annex keep every file as a link, and people link one model's files to another's. But
 * a hidden folder on the way, such as ~/.docker, is no model's. */
static bool may_follow(const char *folder, const char *name, const char *target) {
    const char *way = unshared_part(folder, target);
    bool is_inside = (size_t)(way - target) == strlen(folder) && way != target;
    bool is_cached = strstr(target, "/blobs/") && strstr(target, "/models--");
    if (is_cached || strstr(target, "/.git/annex/objects/")) return true;
    return !strstr(way, "/.") && (is_inside || strcmp(strrchr(target, '/') + 1, name) == 0 || strstr(way, "/blobs/"));
}

static bool check_small_file(const char *folder, const char *name, const char *path, qerror *err) {
    input_file file = {0};
    if (!input_open(&file, path, err)) return false;
    input_close(&file);
    char real_folder[PATH_MAX], target[PATH_MAX] = "";
    return (realpath(folder, real_folder) && realpath(path, target) && may_follow(real_folder, name, target)) ||
           fail(err,
                "%s is a link to %s, which would be stored in the .qm file; if that is "
                "meant, put a copy in its place",
                path, target);
}

bool model_folder_check_small_files(const char *folder, qerror *err) {
    bool ok = true;
    for (const sidecar *small = sidecars; ok && small->name; small++) {
        char *path = must_format("%s%s%s", folder, text_ends_with(folder, "/") ? "" : "/", small->name);
        ok = !path_exists(path) || check_small_file(folder, small->name, path, err);
        free(path);
    }
    return ok;
}
