#include "common/cgroup.h"

#include "common/file.h"

#include <math.h>
#include <string.h>

/* A limit binds every group below it. In a container, the folders above its own group's are not there. */
static double least_on_path(arena *pool, const char *mount, char *group, bool is_version_2, cgroup_limit *limit_of) {
    double least = INFINITY;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        double limit = limit_of(pool, arena_format(pool, "%s%s", mount, group), is_version_2);
        if (limit > 0) least = fmin(least, limit);
    }
    return least;
}

/* Each line is "number:controllers:group". Version 2 names no controllers. */
double cgroup_least_limit(const char *root, const char *controller, cgroup_limit *limit_of) {
    arena pool = {0};
    buffer lines = {0};
    qerror missing;
    double least = INFINITY;
    const char *wanted = arena_format(&pool, ",%s,", controller);
    bool listed = file_read_all(arena_format(&pool, "%s/proc/self/cgroup", root), MAX_REPORT_BYTES, &lines, &missing);
    for (char *rest = listed ? lines.data : NULL, *group; (group = strsep(&rest, "\n"));) {
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(arena_format(&pool, ",%s,", controllers), wanted))) continue;
        const char *mount = arena_format(&pool, "%s/sys/fs/cgroup/%s", root, *controllers ? controller : "");
        least = fmin(least, least_on_path(&pool, mount, group, !*controllers, limit_of));
    }
    buffer_free(&lines);
    arena_free(&pool);
    return least;
}
