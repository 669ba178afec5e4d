#include "runtime/cpu/byte_table.h"

#include <math.h>
#include <string.h>

/* Sixteen entries are so few that some grids fit them by luck, far better than the finest one does. */
enum { TRIALS = 256, TRIALS_PER_LEVEL = 4 };

/* Spreads the entries over `levels` steps, fits the base and the step by least squares, and returns the error. */
static double try_grid(const float entries[TABLE_ENTRIES], double low, double high, double levels, byte_table *table) {
    double mean_level = 0, mean_entry = 0, covariance = 0, variance = 0, error = 0;
    for (size_t i = 0; i < TABLE_ENTRIES; i++) {
        table->levels[i] = (uint8_t)fmax((entries[i] - low) / (high - low) * levels + 0.5, 0); /* 0 for NaN */
        mean_level += (double)table->levels[i] / TABLE_ENTRIES;
        mean_entry += (double)entries[i] / TABLE_ENTRIES;
    }
    for (size_t i = 0; i < TABLE_ENTRIES; i++) {
        covariance += (table->levels[i] - mean_level) * (entries[i] - mean_entry);
        variance += (table->levels[i] - mean_level) * (table->levels[i] - mean_level);
    }
    table->step = variance > 0 ? (float)(covariance / variance) : 0;
    table->base = (float)(mean_entry - table->step * mean_level);
    for (size_t i = 0; i < TABLE_ENTRIES; i++)
        error += pow(table->base + (double)table->step * table->levels[i] - entries[i], 2);
    return error;
}

static byte_table fit(const float entries[TABLE_ENTRIES]) {
    float low = entries[0], high = entries[0];
    for (size_t i = 0; i < TABLE_ENTRIES; i++) {
        low = fminf(low, entries[i]);
        high = fmaxf(high, entries[i]);
    }
    byte_table best, tried;
    double least = try_grid(entries, low, high, UINT8_MAX, &best);
    for (int trial = 1; trial < TRIALS; trial++) {
        double error = try_grid(entries, low, high, UINT8_MAX - (double)trial / TRIALS_PER_LEVEL, &tried);
        if (!(error < least)) continue;
        least = error;
        best = tried;
    }
    return best;
}

void round_table(rounded_table *table, const float entries[TABLE_ENTRIES]) {
    bool is_same = true;
    for (size_t i = 0; i < TABLE_ENTRIES; i++)
        is_same &= table->entries[i] == entries[i];
    if (is_same) return;
    memcpy(table->entries, entries, sizeof table->entries);
    table->nearest = fit(entries);
    float missed[TABLE_ENTRIES];
    for (size_t i = 0; i < TABLE_ENTRIES; i++)
        missed[i] = entries[i] - (table->nearest.base + table->nearest.step * (float)table->nearest.levels[i]);
    table->rest = fit(missed);
}
