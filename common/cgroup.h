/* The limits of the control groups that this process is in, of version 1 or 2. */
#pragma once

#include "common/memory.h"

/* The limit that one group's folder sets. Anything but a positive number stands for none. */
typedef double cgroup_limit(arena *pool, const char *folder, bool is_version_2);

/* The least limit of the process's own group and those above it, or infinity. `root` stands before /proc and /sys, and
 * is empty outside tests. */
double cgroup_least_limit(const char *root, const char *controller, cgroup_limit *limit_of);
