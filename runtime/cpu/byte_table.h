/* An encoding's table, rounded to bytes for the integer kernels. */
#pragma once

#include "format/encoding.h"

/* Entry i stands for base + step * levels[i]. */
typedef struct {
    uint8_t levels[TABLE_ENTRIES];
    float base, step;
} byte_table;

typedef struct {
    float entries[TABLE_ENTRIES];
    byte_table nearest, rest; /* the second holds what the first one misses */
} rounded_table;

/* Does nothing if `table` already holds these entries. One that is not finite makes the base so too. */
void round_table(rounded_table *table, const float entries[TABLE_ENTRIES]);
