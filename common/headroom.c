#include "common/headroom.h"

#include "common/cgroup.h"
#include "common/file.h"
#include "common/text.h"

#include <math.h>
#include <sys/resource.h>

static double memory_limit(arena *pool, const char *folder, bool is_version_2) {
    const char *name = is_version_2 ? "memory.max" : "memory.limit_in_bytes";
    return reported_number(arena_format(pool, "%s/%s", folder, name), "", 0);
}

static double soft_limit(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? (double)limit.rlim_cur : INFINITY;
}

bool headroom_check(uint64_t bytes, const char *purpose, const char *advice, qerror *err) {
    double of_machine = reported_number("/proc/meminfo", "MemAvailable:", 0) * 1024;
    double available = fmin(fmin(of_machine, cgroup_least_limit("", "memory", memory_limit)),
                            fmin(soft_limit(RLIMIT_AS), soft_limit(RLIMIT_DATA)));
    return (double)bytes <= available ||
           fail(err, "%s needs about %s of memory, and %s are available; %s", purpose, text_of_bytes(bytes).text,
                text_of_bytes((uint64_t)available).text, advice);
}
