#include "format/dtype.h"

#include "common/half.h"
#include "common/memory.h"
#include "common/vectorize.h"

static const dtype dtypes[] = {
    {"F32", 4, true, CODES_F32},     {"F16", 2, true, CODES_F16},     {"BF16", 2, true, CODES_BF16},
    {.name = "F64", .bytes = 8},     {.name = "C64", .bytes = 8},     {.name = "BOOL", .bytes = 1},
    {.name = "I8", .bytes = 1},      {.name = "I16", .bytes = 2},     {.name = "I32", .bytes = 4},
    {.name = "I64", .bytes = 8},     {.name = "U8", .bytes = 1},      {.name = "U16", .bytes = 2},
    {.name = "U32", .bytes = 4},     {.name = "U64", .bytes = 8},     {.name = "F8_E4M3", .bytes = 1},
    {.name = "F8_E5M2", .bytes = 1}, {.name = "F8_E8M0", .bytes = 1},
};

const dtype *dtype_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (strcmp(dtypes[i].name, name) == 0) return &dtypes[i];
    return NULL;
}

ALWAYS_INLINE void widen_halves(float (*widen)(uint16_t), const void *restrict elements, size_t count,
                                float *restrict values) {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        values[i] = widen(half_at(elements, i));
}

VECTORIZED static void widen_bf16(const void *elements, size_t count, float *values) {
    widen_halves(float_of_bf16, elements, count, values);
}

VECTORIZED static void widen_f16(const void *elements, size_t count, float *values) {
    widen_halves(float_of_f16, elements, count, values);
}

void dtype_to_floats(const dtype *type, const void *elements, size_t count, float *values) {
    if (type->codes == CODES_F32)
        memcpy(values, elements, count * sizeof *values);
    else if (type->codes == CODES_BF16)
        widen_bf16(elements, count, values);
    else
        widen_f16(elements, count, values);
}

ALWAYS_INLINE void narrow_floats(uint16_t (*narrow)(float), const float *restrict values, size_t count,
                                 uint16_t *restrict halves) {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        halves[i] = narrow(values[i]);
}

void dtype_from_floats(const dtype *type, const float *values, size_t count, void *elements) {
    if (type->codes == CODES_F32)
        memcpy(elements, values, count * sizeof *values);
    else if (type->codes == CODES_BF16)
        narrow_floats(bf16_of_float, values, count, elements);
    else
        narrow_floats(f16_of_float, values, count, elements);
}

const dtype *dtype_of_codes(code_kind codes) {
    const dtype *type = dtypes;
    while (type->codes != codes)
        type++;
    return type;
}
