#include "format/container.h"

#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h> /* turns XXH3_64bits into the version that picks AVX2 or AVX-512 at run time */
#endif

uint64_t qm_checksum(const void *bytes, size_t size) {
    return XXH3_64bits(bytes, size);
}
