#include "format/encode.h"

#include "common/vectorize.h"

#include <string.h>

enum { WORD_BYTES = LINE_BYTES / PANEL_ROWS };

void panel_store_scale(const matrix_layout *layout, uint8_t *panel, uint32_t row, uint32_t group, uint32_t stored) {
    size_t bytes = layout->group_bytes / PANEL_ROWS;
    uint8_t *entry = panel + (size_t)group * layout->group_bytes + row % PANEL_ROWS * bytes;
    for (size_t i = 0; i < bytes; i++)
        entry[i] = (uint8_t)(stored >> 8 * i);
}

ALWAYS_INLINE void store_planes(uint32_t bits, size_t blocks, const uint8_t *codes, uint8_t *words) {
    for (size_t block = 0; block < blocks; block++, codes += BLOCK_COLUMNS) {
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
            memcpy(words + (block * bits + line) * LINE_BYTES, &lines[line], WORD_BYTES);
        }
    }
}

void panel_store_codes(const matrix_layout *layout, uint8_t *panel, uint32_t row, const void *codes) {
    uint8_t *words = panel + layout->scale_bytes + row % PANEL_ROWS * WORD_BYTES;
    uint32_t bits = layout->encoding.bits;
    if (bits >= 8) {
        for (size_t line = 0; line < (size_t)layout->blocks * bits; line++)
            memcpy(words + line * LINE_BYTES, (const uint8_t *)codes + line * WORD_BYTES, WORD_BYTES);
        return;
    }
    /* Unrolling gives each width a loop of its own, in which the planes are constants. */
    UNROLLED for (uint32_t width = 1; width < 8; width++) {
        if (bits == width) store_planes(width, layout->blocks, codes, words);
    }
}
