/* The element types of safetensors files, which a .qm file keeps for tensors that it stores as they came. */
#pragma once

#include "format/encoding.h"

typedef struct {
    const char *name; /* as safetensors spells it */
    uint32_t bytes;
    bool is_float;   /* F32, F16 or BF16: the types that can be packed */
    code_kind codes; /* if is_float */
} dtype;

/* NULL for an unknown name. */
const dtype *dtype_named(const char *name);

/* Widens `count` elements of a float type, at any alignment. */
void dtype_to_floats(const dtype *type, const void *elements, size_t count, float *values);

/* The reverse, to the nearest value, for anything but NaN. `elements` is aligned. */
void dtype_from_floats(const dtype *type, const float *values, size_t count, void *elements);

/* The type of CODES_F32, CODES_F16 or CODES_BF16. */
const dtype *dtype_of_codes(code_kind codes);
