/* The worst that can come of a kernel starting early. Until a block has called await_predecessor(), whatever kernels
 * have written since the last copy or wait reads as NaNs, and a write to device memory is a fault. */
#pragma once

#include <map>
#include <stddef.h>

namespace standin::overlap {

/* `memory` holds the allocations that the kernel may touch. */
void start_kernel(const std::map<const void *, size_t> &memory);
void end_kernel();

/* These two do nothing outside such a kernel. */
void hide_writes();
void show_writes();

/* All kernels so far have ended. */
void settle();

} // namespace standin::overlap
