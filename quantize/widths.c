#include "quantize/widths.h"

#include "quantize/codebook.h"
#include "quantize/plan.h"

#include <stdlib.h>

enum {
    GROUP = 128, /* under feedback, smaller groups gain no more than their bytes would elsewhere, and they run more
                    slowly */
    MAX_BITS = 8,
    VOCABULARY_CAUTION = 16, /* two more bits, where nothing was measured */
};

scheme widths_first_scheme(void) {
    scheme first = scheme_codebook(MIN_CODEBOOK_BITS, GROUP);
    first.gptq = first.encoding.rotated = first.is_open = true;
    return first;
}

bool widths_set(inventory *stock, size_t index, uint32_t bits, qerror *err) {
    return plan_resize(stock, index, scheme_codebook(bits, GROUP), err);
}

/* One more bit for an item that has `bits`. */
typedef struct {
    size_t item;
    uint32_t bits;
    uint64_t bytes;
    double gain; /* for each of them */
} upgrade;

static int compare_upgrades(const void *first, const void *second) {
    const upgrade *a = first, *b = second;
    if (a->gain != b->gain) return a->gain < b->gain ? 1 : -1;
    if (a->bits != b->bits) return a->bits > b->bits ? 1 : -1;
    return (a->item > b->item) - (a->item < b->item);
}

static bool is_measured(const inventory *stock, const double *sensitivities, size_t index) {
    return sensitivities && index < stock->network_count && isfinite(sensitivities[index]);
}

/* For each weight: the geometric mean. */
static double typical_sensitivity(const inventory *stock, const double *sensitivities) {
    double logs = 0, weights = 0;
    for (size_t i = 0; i < stock->count; i++) {
        if (!stock->items[i].scheme.is_open || !is_measured(stock, sensitivities, i) || sensitivities[i] <= 0) continue;
        double elements = (double)stock->tensors[i].shape.elements;
        logs += elements * log(sensitivities[i] / elements);
        weights += elements;
    }
    return weights > 0 ? exp(logs / weights) : 1;
}

/* A coarse grid also shrinks the weights, and its errors are no longer small. */
static double loss_at(uint32_t bits) {
    double distortion = codebook_distortion(bits, GROUP);
    return distortion / pow(1 - distortion, 4);
}

static size_t list_upgrades(const inventory *stock, const double *sensitivities, upgrade *upgrades) {
    double typical = typical_sensitivity(stock, sensitivities);
    size_t count = 0;
    for (size_t i = 0; i < stock->count; i++) {
        if (!stock->items[i].scheme.is_open) continue;
        const qtensor *tensor = &stock->tensors[i];
        uint64_t bytes = (uint64_t)tensor->slices * tensor->layout.panels * tensor->layout.blocks * LINE_BYTES;
        double guess = typical * (double)tensor->shape.elements *
                       (stock->items[i].role == ROLE_VOCABULARY ? VOCABULARY_CAUTION : 1);
        double sensitivity = is_measured(stock, sensitivities, i) ? sensitivities[i] : guess;
        for (uint32_t bits = MIN_CODEBOOK_BITS; bits < MAX_BITS; bits++)
            upgrades[count++] =
                (upgrade){i, bits, bytes, sensitivity * (loss_at(bits) - loss_at(bits + 1)) / (double)bytes};
    }
    return count;
}

/* Each further bit gains less than the one before, so taking the best upgrades first is the best choice, up to the last
 * one that fits. */
bool widths_choose(inventory *stock, const double *sensitivities, uint64_t data_bytes, qerror *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < stock->count; i++) {
        ok = !stock->items[i].scheme.is_open || widths_set(stock, i, MIN_CODEBOOK_BITS, err);
        data_bytes -= stock->tensors[i].bytes;
    }
    upgrade *upgrades = must_alloc(stock->count * MAX_BITS, sizeof *upgrades);
    size_t count = list_upgrades(stock, sensitivities, upgrades);
    qsort(upgrades, count, sizeof *upgrades, compare_upgrades);
    for (const upgrade *next = upgrades; ok && next < upgrades + count; next++) {
        if (next->bytes > data_bytes || stock->tensors[next->item].layout.encoding.bits != next->bits) continue;
        ok = widths_set(stock, next->item, next->bits + 1, err);
        data_bytes -= next->bytes;
    }
    free(upgrades);
    return ok;
}
