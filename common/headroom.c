#include "common/headroom.h"

#include "common/file.h"
#include "common/memory.h"
#include "common/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { MAX_REPORT_BYTES = 1 << 20 };

/* The number after `label` in one of the kernel's reports, times `unit`; no limit if there is none. */
static uint64_t reported(const char *path, const char *label, uint64_t unit) {
    buffer text = {0};
    qerror absent;
    const char *found = file_read_all(path, MAX_REPORT_BYTES, &text, &absent) ? strstr(text.data, label) : NULL;
    uint64_t value = found ? strtoull(found + strlen(label), NULL, 10) * unit : 0;
    buffer_free(&text);
    return value ? value : UINT64_MAX;
}

static uint64_t soft_limit(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

bool headroom_check(uint64_t bytes, const char *purpose, const char *advice, qerror *err) {
    const uint64_t limits[] = {
        reported("/proc/meminfo", "MemAvailable:", 1024),
        reported("/sys/fs/cgroup/memory.max", "", 1), /* a container sees its own group at the root */
        reported("/sys/fs/cgroup/memory/memory.limit_in_bytes", "", 1),
        soft_limit(RLIMIT_AS),
        soft_limit(RLIMIT_DATA),
    };
    uint64_t available = UINT64_MAX;
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        available = MIN_OF(available, limits[i]);
    return bytes <= available || fail(err, "%s needs about %s of memory, and %s are available; %s", purpose,
                                      text_of_bytes(bytes).text, text_of_bytes(available).text, advice);
}
