#include "quantize/nf4.h"

#include "common/memory.h"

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
    for (size_t i = 0; i < count; i++)
        second_level[i / NESTED_RUN] = MAX_OF(second_level[i / NESTED_RUN], fabsf(scales[i] - head->mean));
}

uint8_t nested_scale_round(const void *nested, size_t group_index, float *scale) {
    const nested_scales *head = nested;
    float second_level = ((const float *)(head + 1))[group_index / NESTED_RUN];
    float wanted = second_level < FLT_MIN ? 0 : (*scale - head->mean) / second_level;
    uint32_t code = 0;
    for (uint32_t step = NESTED_MAP_ENTRIES / 2; step; step /= 2)
        code += step * (2 * wanted > head->map[code + step - 1] + head->map[code + step]);
    *scale = head->map[code] * second_level + head->mean;
    return (uint8_t)code;
}
