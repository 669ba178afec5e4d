#include "format/rotation.h"

#include "common/memory.h"
#include "common/vectorize.h"

#include <string.h>

#define SIGN(column) (ROTATION_FLIPS(column) ? -1.0F : 1.0F)
#define SIGNS_4(first) SIGN(first), SIGN((first) + 1), SIGN((first) + 2), SIGN((first) + 3)
#define SIGNS_16(first) SIGNS_4(first), SIGNS_4((first) + 4), SIGNS_4((first) + 8), SIGNS_4((first) + 12)
#define SIGNS_64(first) SIGNS_16(first), SIGNS_16((first) + 16), SIGNS_16((first) + 32), SIGNS_16((first) + 48)

const float rotation_signs[ROTATION_COLUMNS] = {SIGNS_64(0), SIGNS_64(64)};

ALWAYS_INLINE void flip(float *values, size_t first, size_t size) {
#pragma omp simd
    for (size_t i = 0; i < size; i++)
        values[i] *= rotation_signs[first + i];
}

/* Each round pairs neighbours, and writes the sums before the differences. That brings the next round's partners side
 * by side, and the last round leaves everything in its place. */
ALWAYS_INLINE void mix(float *values, size_t size) {
    float before[ROTATION_COLUMNS];
    for (size_t distance = 1; distance < size; distance *= 2) {
        memcpy(before, values, size * sizeof *values);
#pragma omp simd
        for (size_t i = 0; i < size / 2; i++) {
            values[i] = (before[2 * i] + before[2 * i + 1]) * ROTATION_GAIN;
            values[size / 2 + i] = (before[2 * i] - before[2 * i + 1]) * ROTATION_GAIN;
        }
    }
}

VECTORIZED static void transform(float *values, size_t columns, bool is_inverse) {
    size_t first = 0;
    UNROLLED for (size_t power = 0; power < 8; power++) {
        const size_t size = ROTATION_COLUMNS >> power;
        for (; first + size <= columns; first += size) {
            if (!is_inverse) flip(values + first, first % ROTATION_COLUMNS, size);
            mix(values + first, size);
            if (is_inverse) flip(values + first, first % ROTATION_COLUMNS, size);
        }
    }
}

void rotate_row(float *values, size_t columns) {
    transform(values, columns, false);
}

void unrotate_row(float *values, size_t columns) {
    transform(values, columns, true);
}
