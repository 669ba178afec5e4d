/* How many threads to run. */
#pragma once

#include <stdint.h>

/* The cores that this process may use: those of its affinity mask, within the CPU quotas of its control groups. `root`
 * stands before /proc and /sys, and is empty outside tests. */
uint32_t usable_cores(const char *root);

/* Sets OpenMP's thread count: to `asked` if that is positive, else to OMP_NUM_THREADS, else to usable_cores(). */
void set_thread_count(int64_t asked);
