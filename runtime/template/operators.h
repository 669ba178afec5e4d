/* Python's operators, indexing and slicing. */
#pragma once

#include "runtime/template/value.h"

typedef enum {
    OP_EQUAL,
    OP_UNEQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
    OP_CONCAT,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
} operation;

value value_operate(context *cx, operation op, value a, value b);

/* A dict's entry, or a sequence's item or character, counted from the end if negative. May be absent. */
value value_index(context *cx, value container, value key);

/* A bound that was left out is absent or none. */
value value_slice(context *cx, value sequence, value start, value stop, value step);

/* The number of items of Python's range(); `step` is not 0. */
uint64_t range_length(int64_t start, int64_t stop, int64_t step);
