/* What the stand-in's parts share. */
#pragma once

#include "tests/cuda/standin/machine.h"

#include <cuda_runtime.h>

namespace standin {

/* Ends the program, for what a GPU would answer with a crash, a hang or undefined results. */
[[noreturn]] void fault(const char *what);

/* Counts a call towards standin_settings.calls_to_crash, and tells whether the device still works. */
bool device_works();

/* Lets the stream's earlier work take effect. False if there is no such stream. */
bool drain(cudaStream_t stream);

/* While one lives, AddressSanitizer lets code touch the device allocations that it has opened. At any other time,
 * touching device memory is an error. */
class device_access {
  public:
    ~device_access();

    /* False unless the range lies within one allocation. */
    bool open(const void *start, size_t bytes);
};

bool is_device_range(const void *start, size_t bytes);

/* Runs every thread of every block to its end. */
void run_grid(const cudaLaunchConfig_t &config, const kernel_call &call);

} // namespace standin
