#include "format/encode.h"

#include "common/memory.h"
#include "common/vectorize.h"

#include <string.h>

enum { WORD_BYTES = LINE_BYTES / PANEL_ROWS };

void panel_store_scale(const matrix_layout *layout, uint8_t *panel, uint32_t row, uint32_t group, uint64_t stored) {
    size_t bytes = layout->group_bytes / PANEL_ROWS;
    uint8_t *entry = panel + (size_t)group * layout->group_bytes + row % PANEL_ROWS * bytes;
    for (size_t i = 0; i < bytes; i++)
        entry[i] = (uint8_t)(stored >> 8 * i);
}

ALWAYS_INLINE void store_planes(uint32_t bits, const uint8_t *codes, uint8_t *words) {
    uint32_t quads[BLOCK_QUADS], lines[8] = {0};
    memcpy(quads, codes, sizeof quads);
    UNROLLED for (uint32_t power = 0; power < 4; power++) {
        uint32_t plane = 1U << power;
        if (!(bits & plane)) continue;
        UNROLLED for (uint32_t quad = 0; quad < BLOCK_QUADS; quad++) {
            lines[PLANE_LINE(bits, plane, quad)] |= (quads[quad] >> PLANE_START(bits, plane) & PLANE_MASK(plane))
                                                    << PLANE_SHIFT(plane, quad);
        }
    }
    UNROLLED for (uint32_t line = 0; line < bits; line++) {
        memcpy(words + line * LINE_BYTES, &lines[line], WORD_BYTES);
    }
}

/* All rows fill a few lines before the next ones, which then stay in the cache. */
ALWAYS_INLINE void store_rows(uint32_t bits, size_t row_bytes, size_t rows, const uint8_t *codes, uint8_t *words) {
    for (size_t at = 0; at < row_bytes; at += BLOCK_COLUMNS, words += bits * LINE_BYTES)
        for (size_t row = 0; row < rows; row++)
            store_planes(bits, codes + row * row_bytes + at, words + row * WORD_BYTES);
}

void panel_store_codes(const matrix_layout *layout, uint8_t *panel, uint32_t first_row, uint32_t count,
                       const void *codes) {
    uint8_t *words = panel + layout->scale_bytes + first_row % PANEL_ROWS * WORD_BYTES;
    /* Unrolling gives each width a loop of its own, in which the planes are constants. Floats lie as their bytes would
     * at 8 bits. */
    UNROLLED for (uint32_t bits = 1; bits <= 8; bits++) {
        if (bits == MIN_OF(layout->encoding.bits, 8)) store_rows(bits, row_code_bytes(layout), count, codes, words);
    }
}
