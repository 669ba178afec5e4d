#include "quantize/nested_scales.h"

#include "common/half.h"
#include "common/memory.h"
#include "common/vectorize.h"

#include <float.h>
#include <math.h>

/* Seven decades below 1, each with twice the points of the one under it; both signs; then 0 and 1. */
static void fill_dynamic_map(float map[NESTED_MAP_ENTRIES]) {
    const int zero = NESTED_MAP_ENTRIES / 2 - 1;
    for (int decade = 0; decade < 7; decade++)
        for (int points = 1 << decade, i = 0; i < points; i++) {
            float value = (float)(pow(10, decade - 6) * (0.1 + 0.9 * (i + 0.5) / points));
            map[zero + points + i] = value;
            map[zero - points - i] = -value;
        }
    map[zero] = 0;
    map[NESTED_MAP_ENTRIES - 1] = 1;
}

void nested_scales_fit(const float *scales, size_t count, void *nested) {
    nested_scales *head = nested;
    float *second_level = (float *)(head + 1);
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += scales[i];
    head->mean = (float)(total / (double)count);
    fill_dynamic_map(head->map);
    for (size_t first = 0; first < count; first += NESTED_RUN) {
        float distances[NESTED_RUN];
        size_t length = MIN_OF(NESTED_RUN, count - first);
#pragma omp simd
        for (size_t i = 0; i < length; i++)
            distances[i] = scales[first + i] - head->mean;
        second_level[first / NESTED_RUN] = largest_magnitude(distances, length);
    }
}

/* Each step of the binary search waits for the one before, so several searches take their steps in turn. */
void nested_scales_round(const void *nested, size_t first_group, size_t count, float *scales, uint8_t *codes) {
    enum { TOGETHER = 8 };
    const nested_scales *head = nested;
    for (size_t first = 0; first < count; first += TOGETHER) {
        float second_level[TOGETHER], wanted[TOGETHER];
        size_t found[TOGETHER] = {0};
        for (size_t i = 0; i < TOGETHER; i++) {
            size_t group = MIN_OF(first + i, count - 1);
            second_level[i] = ((const float *)(head + 1))[(first_group + group) / NESTED_RUN];
            wanted[i] = second_level[i] < FLT_MIN ? 0 : 2 * ((scales[group] - head->mean) / second_level[i]);
        }
        for (size_t step = NESTED_MAP_ENTRIES / 2; step; step /= 2) {
            UNROLLED for (size_t i = 0; i < TOGETHER; i++) {
                found[i] += step * (wanted[i] > head->map[found[i] + step - 1] + head->map[found[i] + step]);
            }
        }
        for (size_t i = 0; i < MIN_OF(TOGETHER, count - first); i++) {
            codes[first + i] = (uint8_t)found[i];
            scales[first + i] = head->map[found[i]] * second_level[i] + head->mean;
        }
    }
}
