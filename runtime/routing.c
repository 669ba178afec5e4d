#include "runtime/routing.h"

#include "common/half.h"
#include "common/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

routing routing_make(const decoder_shape *shape, size_t max_rows) {
    size_t places = max_rows * shape->chosen;
    return (routing){must_alloc(max_rows * shape->experts, sizeof(float)),
                     must_alloc(shape->experts + 2, sizeof(uint32_t)), must_alloc(places, sizeof(row_share)),
                     must_alloc(places, sizeof(row_share))};
}

void routing_free(routing *routes) {
    free(routes->logits);
    free(routes->starts);
    free(routes->sources);
    free(routes->results);
}

/* Each share's `row` gets an expert's number. */
static void choose_for_row(const expert_mixture *mixture, const float *logits, row_share *best) {
    uint32_t chosen = mixture->chosen;
    for (uint32_t e = 0; e < mixture->count; e++) {
        uint32_t rank = MIN_OF(e, chosen);
        for (; rank && logits[e] > best[rank - 1].weight; rank--)
            if (rank < chosen) best[rank] = best[rank - 1];
        if (rank < chosen) best[rank] = (row_share){e, logits[e]};
    }
    float peak = best[0].weight, total = largest_magnitude(logits, mixture->count) * 0; /* passes a NaN on */
    for (uint32_t e = 0; !mixture->renormalizes && e < mixture->count; e++)
        total += expf(logits[e] - peak);
    for (uint32_t rank = 0; rank < chosen; rank++) {
        best[rank].weight = expf(best[rank].weight - peak);
        if (mixture->renormalizes) total += best[rank].weight;
    }
    for (uint32_t rank = 0; rank < chosen; rank++)
        best[rank].weight /= total;
}

/* A counting sort. Each expert's next free place moves up to its end, which is the start of the one after it. */
void routing_choose(routing *routes, const expert_mixture *mixture, uint32_t rows) {
    uint32_t places = rows * mixture->chosen, *next = routes->starts + 1;
    memset(routes->starts, 0, (mixture->count + 2) * sizeof *routes->starts);
    for (size_t row = 0; row < rows; row++)
        choose_for_row(mixture, routes->logits + row * mixture->count, routes->results + row * mixture->chosen);
    for (uint32_t i = 0; i < places; i++)
        next[routes->results[i].row + 1]++;
    for (uint32_t e = 1; e < mixture->count; e++)
        next[e] += next[e - 1];
    for (uint32_t i = 0; i < places; i++) {
        uint32_t place = next[routes->results[i].row]++;
        routes->sources[place] = (row_share){i / mixture->chosen, 1};
        routes->results[i].row = place;
    }
}

uint32_t routing_rows_before(const routing *routes, uint32_t expert_index, uint32_t row) {
    uint32_t first = routes->starts[expert_index], place = first;
    while (place < routes->starts[expert_index + 1] && routes->sources[place].row < row)
        place++;
    return place - first;
}
