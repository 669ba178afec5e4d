#include "quantize/import/coded_weight.h"

#include "format/foreign.h"

#include <inttypes.h>
#include <string.h>

source_tensor coded_as_floats(const coded_weight *weight, const char *name, arena *memory) {
    uint64_t rows = weight->codes.rows, columns = weight->codes.columns;
    return (source_tensor){name,
                           {2, {rows, columns}, rows * columns},
                           dtype_named("F32"),
                           rows * columns * sizeof(float),
                           weight->codes.tensor->file,
                           .coded = memcpy(arena_alloc(memory, 1, sizeof *weight), weight, sizeof *weight)};
}

bool coded_set_shape(coded_weight *weight, uint64_t rows, uint64_t columns) {
    uint64_t group = quanto_group(columns) ? quanto_group(columns) : columns;
    if (rows > MAX_MATRIX_SIDE || columns > MAX_MATRIX_SIDE || group != weight->group ||
        rows * columns != (uint64_t)weight->codes.rows * weight->codes.columns)
        return false;
    weight->codes.rows = (uint32_t)rows;
    weight->codes.columns = (uint32_t)columns;
    weight->scale_steps.band_step = weight->offset_steps.band_step = coded_groups(weight);
    weight->lacks_shape = false;
    return true;
}

bool coded_read_group_index(const coded_weight *weight, uint32_t *groups, qerror *err) {
    const source_tensor *index = weight->group_index;
    if (!source_read(index, 0, groups, index->bytes, err)) return false;
    for (size_t column = 0; column < weight->codes.columns; column++)
        if (groups[column] >= coded_groups(weight))
            return fail(err, "the tensor %s names the group %" PRId32 "; expected 0 to %" PRIu32, index->name,
                        (int32_t)groups[column], coded_groups(weight) - 1);
    return true;
}
