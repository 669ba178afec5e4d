#include "common/cores.h"

#include "common/cgroup.h"
#include "common/file.h"

#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdlib.h>

enum {
    /* The second thread of a core adds little arithmetic and no bandwidth. On a larger machine, waiting for it costs
     * more than that. */
    MOST_CPUS_WITH_SIBLINGS = 8,
};

/* In cores. No quota is "max" or -1. */
static double cpu_quota(arena *pool, const char *folder, bool is_version_2) {
    const char *quota = arena_format(pool, "%s/%s", folder, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us");
    const char *period = is_version_2 ? quota : arena_format(pool, "%s/cpu.cfs_period_us", folder);
    return reported_number(quota, "", 0) / reported_number(period, "", is_version_2);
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
        double first = reported_number(
            arena_format(pool, "%s/sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list", root, cpu), "", 0);
        CPU_SET(first >= 0 ? (size_t)first : cpu, &cores);
    }
    return CPU_COUNT(&cores);
}

uint32_t usable_cores(const char *root) {
    arena pool = {0};
    double cores = fmin(count_cores(&pool, root), fmax(round(cgroup_least_limit(root, "cpu", cpu_quota)), 1));
    arena_free(&pool);
    return (uint32_t)cores;
}

void set_thread_count(int64_t asked) {
    if (asked > 0 || !getenv("OMP_NUM_THREADS")) omp_set_num_threads(asked > 0 ? (int)asked : (int)usable_cores(""));
}
