/* A weight that another library quantized: where its codes and scales lie, and what they mean. Rows are outputs, even
 * where the float model holds the matrix transposed. A value is (level - zero) * scale + offset. */
#pragma once

#include "quantize/import/packing.h"

/* Where a group's number lies among those of its kind: first + band * band_step + group * group_step. */
typedef struct {
    size_t first, band_step, group_step;
} grid_steps;

/* bitsandbytes' double quantization: a scale is map[byte] * scales[its index / run] + mean. */
typedef struct {
    const source_tensor *map, *scales;
    uint32_t run;
    float mean;
} second_level;

/* Each tensor but the codes and the scales may be NULL. */
typedef struct coded_weight {
    const char *method; /* for a label, such as "gptq" */
    code_kind kind;
    input_kind inputs;
    packed_codes codes;
    const source_tensor *table;

    uint32_t group;      /* the columns that share a scale; the last group may be short */
    uint32_t band;       /* and the rows */
    uint32_t run;        /* if not 0, a scale serves this many weights in a run, with no regard to where a row ends */
    float scale_divisor; /* or 0 */
    const source_tensor *scales, *offsets;
    grid_steps scale_steps, offset_steps;
    second_level nested;
    packed_codes zeros; /* a matrix of [bands, groups] */

    const source_tensor *group_index; /* each column's group, unless they lie in order */
    uint64_t order_checksum;          /* of that; else 0 */
    struct coded_cache *cache;

    bool offsets_are_shifts; /* they are subtracted, and from code * scale */
    bool zeros_are_transposed, zeros_are_less_one;
    bool has_uneven_groups;
    bool lacks_shape; /* each of its rows is one group, and only the model can tell how many make up a true row */
} coded_weight;

static inline uint32_t coded_groups(const coded_weight *weight) {
    return DIV_UP(weight->codes.columns, weight->group);
}

/* The weight as the rest of qpack sees it: a matrix of floats, which source_read() decodes. It holds a copy. */
source_tensor coded_as_floats(const coded_weight *weight, const char *name, arena *memory);

/* For a weight that lacks its shape. False if this cannot be it. */
bool coded_set_shape(coded_weight *weight, uint64_t rows, uint64_t columns);

/* Reads the group_index, which has an element for each column, and fails unless each is one of the groups. */
bool coded_read_group_index(const coded_weight *weight, uint32_t *groups, qerror *err);
