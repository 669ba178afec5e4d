/* Which kernels this CPU can run. */
#pragma once

#include "runtime/cpu/kernels.h"

enum { MAX_KERNEL_SETS = 3 };

/* Lists them, the fastest first, and returns their number. */
size_t cpu_kernel_sets(const cpu_kernels *sets[MAX_KERNEL_SETS]);

/* The fastest, or those that the environment variable QRUN_ISA names. */
const cpu_kernels *cpu_choose_kernels(qerror *err);

backend *cpu_backend_open_with(const cpu_kernels *kernels, const backend_config *config, qerror *err);
