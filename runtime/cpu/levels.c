#include "runtime/cpu/cpu.h"

#include <math.h>

enum { STEP_TRIALS = 4096 };

/* Rounds the table to `step`, then refits step and base to those bytes. Returns the weighted squared error. */
static double fit_levels(const float table[TABLE_ENTRIES], double low, double high, double step, byte_levels *fit) {
    double weights[TABLE_ENTRIES], total = 0, mean_byte = 0, mean_level = 0, spread = 0, covariance = 0, error = 0;
    for (int i = 0; i < TABLE_ENTRIES; i++) {
        /* Weights crowd around zero, so the middle of a table is used about four times as often as its ends. */
        weights[i] = 1 - 0.75 * fabs(2 * (table[i] - low) / (high - low) - 1);
        fit->bytes[i] = (uint8_t)lrint((table[i] - low) / step);
        total += weights[i];
        mean_byte += weights[i] * fit->bytes[i];
        mean_level += weights[i] * table[i];
    }
    mean_byte /= total;
    mean_level /= total;
    for (int i = 0; i < TABLE_ENTRIES; i++) {
        spread += weights[i] * (fit->bytes[i] - mean_byte) * (fit->bytes[i] - mean_byte);
        covariance += weights[i] * (fit->bytes[i] - mean_byte) * (table[i] - mean_level);
        error += weights[i] * (table[i] - mean_level) * (table[i] - mean_level);
    }
    fit->step = (float)(covariance / spread);
    fit->base = (float)(mean_level - covariance / spread * mean_byte);
    return error - covariance * covariance / spread;
}

byte_levels levels_of_table(const float table[TABLE_ENTRIES]) {
    double low = table[0], high = table[0], sum = 0;
    for (int i = 0; i < TABLE_ENTRIES; i++) {
        low = fmin(low, table[i]);
        high = fmax(high, table[i]);
        sum += table[i];
    }
    byte_levels best = {.base = (float)(sum / TABLE_ENTRIES), .step = 1}, trial;
    if (!isfinite(sum) || low == high) return best;
    /* The finest grid is rarely the best: some coarser one happens to pass nearer to all sixteen entries. */
    double least = INFINITY;
    for (int i = 0; i < STEP_TRIALS; i++) {
        double error = fit_levels(table, low, high, (high - low) / (255 - 128.0 * i / STEP_TRIALS), &trial);
        if (error >= least) continue;
        least = error;
        best = trial;
    }
    return best;
}
