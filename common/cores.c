#include "common/cores.h"

#include "common/file.h"
#include "common/memory.h"

#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_REPORT_BYTES = 1 << 16,
    /* The second thread of a core adds little arithmetic and no bandwidth. On a larger machine, waiting for it costs
     * more than that. */
    MOST_CPUS_WITH_SIBLINGS = 8,
};

/* The number at `index` among those in a file, or NaN. */
static double number_in(const char *path, int index) {
    buffer text = {0};
    qerror missing;
    double number = NAN;
    if (file_read_all(path, MAX_REPORT_BYTES, &text, &missing)) {
        char *start = text.data, *end;
        for (int i = 0; i <= index; i++, start = end) {
            number = strtod(start, &end);
            if (end == start) number = NAN;
        }
    }
    buffer_free(&text);
    return number;
}

/* A quota binds every group below it. In a container, the folders above its own group's are not there. */
static double quota_of_group(arena *pool, const char *mount, char *group, bool is_version_2) {
    double least = INFINITY;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        const char *folder = arena_format(pool, "%s%s", mount, group);
        const char *quota = arena_format(pool, "%s/%s", folder, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us");
        const char *period = is_version_2 ? quota : arena_format(pool, "%s/cpu.cfs_period_us", folder);
        double cores = number_in(quota, 0) / number_in(period, is_version_2);
        if (cores > 0) least = fmin(least, cores); /* no quota is "max" or -1 */
    }
    return least;
}

/* Each line is "number:controllers:group". Version 2 names no controllers. */
static double least_quota(arena *pool, const char *root) {
    buffer lines = {0};
    qerror missing;
    double least = INFINITY;
    bool listed = file_read_all(arena_format(pool, "%s/proc/self/cgroup", root), MAX_REPORT_BYTES, &lines, &missing);
    for (char *rest = listed ? lines.data : NULL, *group; (group = strsep(&rest, "\n"));) {
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(arena_format(pool, ",%s,", controllers), ",cpu,"))) continue;
        const char *mount = arena_format(pool, "%s/sys/fs/cgroup%s", root, *controllers ? "/cpu" : "");
        least = fmin(least, quota_of_group(pool, mount, group, !*controllers));
    }
    buffer_free(&lines);
    return least;
}

/* A core goes by the first CPU on it. */
static int count_cores(arena *pool, const char *root) {
    cpu_set_t allowed, cores;
    int cpus = omp_get_num_procs();
    if (cpus <= MOST_CPUS_WITH_SIBLINGS || sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        CPU_COUNT(&allowed) != cpus) /* OpenMP has bound this thread, as the user asked */
        return cpus;
    CPU_ZERO(&cores);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        double first = number_in(
            arena_format(pool, "%s/sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list", root, cpu), 0);
        CPU_SET(first >= 0 ? (size_t)first : cpu, &cores);
    }
    return CPU_COUNT(&cores);
}

uint32_t usable_cores(const char *root) {
    arena pool = {0};
    double cores = fmin(count_cores(&pool, root), fmax(round(least_quota(&pool, root)), 1));
    arena_free(&pool);
    return (uint32_t)cores;
}

void set_thread_count(int64_t asked) {
    if (asked > 0 || !getenv("OMP_NUM_THREADS")) omp_set_num_threads(asked > 0 ? (int)asked : (int)usable_cores(""));
}
