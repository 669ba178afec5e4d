#include "runtime/cpu/isa.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

size_t cpu_kernel_sets(const cpu_kernels *sets[MAX_KERNEL_SETS]) {
    size_t count = 0;
#ifdef __x86_64__
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* all of these have F16C */
    if (has_avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
        sets[count++] = &avx512_kernels;
    if (has_avx2) sets[count++] = &avx2_kernels;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets[count++] = &neon_dot_kernels;
#endif
    sets[count++] = &portable_kernels;
    return count;
}

const cpu_kernels *cpu_choose_kernels(qerror *err) {
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    size_t count = cpu_kernel_sets(sets);
    const char *wanted = getenv("QRUN_ISA");
    for (size_t i = 0; i < count; i++)
        if (!wanted || !*wanted || strcmp(wanted, sets[i]->math.name) == 0) return sets[i];
    error_set(err, "QRUN_ISA is \"%s\"; expected avx512, avx2, neon-dot or portable, and on this CPU at most %s",
              wanted, sets[0]->math.name);
    return NULL;
}

const host_math *host_math_choose(qerror *err) {
    const cpu_kernels *kernels = cpu_choose_kernels(err);
    return kernels ? &kernels->math : NULL;
}
