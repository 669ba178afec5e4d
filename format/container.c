#include "format/container.h"

#include "common/text.h"

#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h> /* turns XXH3_64bits into the version that picks AVX2 or AVX-512 at run time */
#endif

uint64_t qm_checksum(const void *bytes, size_t size) {
    return XXH3_64bits(bytes, size);
}

bool qm_count_section(const qm_section *entry, uint64_t *total, qerror *err) {
    if (entry->bytes > QM_MAX_SECTION_BYTES)
        return fail(err, "the section \"%s\" takes %s, over the limit of %s", entry->name,
                    text_of_bytes(entry->bytes).text, text_of_bytes(QM_MAX_SECTION_BYTES).text);
    *total += entry->bytes;
    return *total <= QM_MAX_SECTIONS_BYTES ||
           fail(err, "the sections together are over the limit of %s", text_of_bytes(QM_MAX_SECTIONS_BYTES).text);
}
