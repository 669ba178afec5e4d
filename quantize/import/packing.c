#include "quantize/import/packing.h"

#include "common/half.h"
#include "common/vectorize.h"
#include "format/foreign.h"

#include <stdlib.h>
#include <string.h>

/* A thread takes this many rows at a time: in AWQ's layout, they fill a cache line. */
enum { TASK_ROWS = 128, WORD_NIBBLES = 8, TILE_ROWS = 8, ROW_LANES = 4 };

/* Eight codes fill `bits` whole bytes. Halving them three times gives each a byte of its own. */
VECTORIZED static void unpack_stream(const uint8_t *restrict stream, size_t count, uint32_t bits,
                                     uint8_t *restrict codes) {
    const uint64_t fours = (1ULL << 4 * bits) - 1, twos = ((1ULL << 2 * bits) - 1) * 0x100000001,
                   ones = ((1ULL << bits) - 1) * 0x1000100010001;
    for (size_t i = 0; i < DIV_UP(count, 8); i++) {
        uint64_t fields;
        memcpy(&fields, stream + i * bits, sizeof fields);
        fields = (fields & fours) | (fields >> 4 * bits & fours) << 32;
        fields = (fields & twos) | (fields >> 2 * bits & twos) << 16;
        fields = (fields & ones) | (fields >> bits & ones) << 8;
        memcpy(codes + 8 * i, &fields, sizeof fields);
    }
}

VECTORIZED static void raise_codes(uint8_t *codes, size_t count, uint8_t step, uint8_t mask) {
    for (size_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(codes[i] + step) & mask;
}

VECTORIZED static void unpack_high_first(const uint8_t *restrict raw, size_t first, size_t count,
                                         uint8_t *restrict codes) {
    raw += first / 2;
    if (first % 2) *codes++ = *raw++ & 15;
    for (size_t i = 0; i < DIV_UP(count - first % 2, 2); i++) {
        codes[2 * i] = raw[i] >> 4;
        codes[2 * i + 1] = raw[i] & 15;
    }
}

VECTORIZED static void unpack_slabs(const packed_codes *packed, const uint8_t *restrict raw, size_t first,
                                    uint8_t *restrict codes) {
    size_t slab = packed->tensor->bytes, columns = packed->columns;
    for (size_t done = 0, run; done < columns; done += run) {
        size_t start = (first + done) % slab;
        uint32_t shift = (uint32_t)((first + done) / slab) * packed->bits, mask = (1U << packed->bits) - 1;
        run = MIN_OF(columns - done, slab - start);
        for (size_t i = 0; i < run; i++)
            codes[done + i] = (uint8_t)(raw[start + i] >> shift & mask);
    }
}

/* Four lanes of a warp share each block of a row. A lane's word holds one pair out of every eight columns: the even
 * columns in its low half, and the odd ones in its high half. */
static void unpack_tiles(const packed_codes *packed, const uint8_t *raw, size_t row, uint8_t *codes) {
    size_t tiles_across = packed->tensor->shape.sides[1], words = packed->tensor->shape.sides[3];
    for (size_t block = 0; block < unpacked_stride(packed) / BLOCK_COLUMNS; block++, codes += BLOCK_COLUMNS) {
        size_t tile = row / TILE_ROWS * tiles_across + block / words;
        size_t first_lane = (tile * TILE_ROWS + row % TILE_ROWS) * ROW_LANES;
        UNROLLED for (size_t lane = 0; lane < ROW_LANES; lane++) {
            uint32_t word = word_at(raw, (first_lane + lane) * words + block % words);
            UNROLLED for (size_t field = 0; field < WORD_NIBBLES; field++) {
                codes[field % 4 * 8 + lane * 2 + field / 4] = word >> 4 * field & 15;
            }
        }
    }
}

static void unpack_row(const packed_codes *packed, const uint8_t *raw, size_t row, uint8_t *codes) {
    size_t columns = packed->columns;
    const uint8_t *stream = raw + row * (packed->tensor->bytes / packed->rows);
    switch (packed->packing) {
    case PACKED_SIGNED_BYTES:
        raise_codes(memcpy(codes, stream, columns), columns, (uint8_t)(1U << (packed->bits - 1)), UINT8_MAX);
        break;
    case PACKED_SIGNED_NIBBLES:
        unpack_stream(stream, columns, 4, codes);
        raise_codes(codes, columns, 8, 15);
        break;
    case PACKED_HIGH_FIRST: unpack_high_first(raw, row * columns, columns, codes); break;
    case PACKED_SLABS: unpack_slabs(packed, raw, row * columns, codes); break;
    case PACKED_TILES: unpack_tiles(packed, raw, row, codes); break;
    default: unpack_stream(stream, columns, packed->bits, codes);
    }
}

/* The streams of a panel's rows are gathered first, which takes whole cache lines. */
static void unpack_abreast(const packed_codes *packed, const uint8_t *raw, size_t first, size_t end, uint8_t *codes) {
    size_t words = packed->tensor->shape.sides[0], pitch = words + LINE_BYTES / sizeof(uint32_t);
    uint32_t *streams = must_alloc(PANEL_ROWS * pitch, sizeof *streams);
    for (; first < end; first += PANEL_ROWS) {
        size_t count = MIN_OF(PANEL_ROWS, end - first);
        for (size_t word = 0; word < words; word++)
            for (size_t i = 0; i < count; i++)
                streams[i * pitch + word] = word_at(raw, word * packed->rows + first + i);
        for (size_t i = 0; i < count; i++)
            unpack_stream((const uint8_t *)(streams + i * pitch), packed->columns, packed->bits,
                          codes + (first + i) * unpacked_stride(packed));
    }
    free(streams);
}

/* A block of columns at a time, so that each line of the tensor is fetched once. */
VECTORIZED static void unpack_awq(const packed_codes *packed, const uint8_t *raw, size_t first, size_t end,
                                  uint8_t *codes) {
    uint32_t words[TASK_ROWS / WORD_NIBBLES][BLOCK_COLUMNS] = {0};
    size_t stride = unpacked_stride(packed);
    for (size_t column = 0; column < stride; column += BLOCK_COLUMNS) {
        for (size_t i = 0; i < MIN_OF(BLOCK_COLUMNS, packed->columns - column); i++)
            for (size_t word = 0; word < (end - first) / WORD_NIBBLES; word++)
                words[word][i] = word_at(raw, ((column + i) * packed->rows + first) / WORD_NIBBLES + word);
        for (size_t row = 0; row < end - first; row++) {
            uint32_t shift = 4 * (uint32_t)awq_field_of(row % WORD_NIBBLES);
            for (size_t i = 0; i < BLOCK_COLUMNS; i++)
                codes[(first + row) * stride + column + i] = words[row / WORD_NIBBLES][i] >> shift & 15;
        }
    }
}

void unpack_codes(const packed_codes *packed, const uint8_t *raw, uint8_t *codes) {
#pragma omp parallel for schedule(dynamic) if (packed->rows > TASK_ROWS)
    for (size_t first = 0; first < packed->rows; first += TASK_ROWS) {
        size_t end = MIN_OF(first + TASK_ROWS, packed->rows);
        if (packed->packing == PACKED_ROWS_ABREAST)
            unpack_abreast(packed, raw, first, end, codes);
        else if (packed->packing == PACKED_AWQ)
            unpack_awq(packed, raw, first, end, codes);
        else
            for (size_t row = first; row < end; row++)
                unpack_row(packed, raw, row, codes + row * unpacked_stride(packed));
    }
}
