#include "format/tensor.h"

#include "common/memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdckdint.h>
#include <string.h>

#define MAX_ELEMENTS ((uint64_t)1 << 40)

bool shape_from_json(const cJSON *sides, tensor_shape *shape, qerror *err) {
    if (!cJSON_IsArray(sides)) return fail(err, "\"shape\" must be a list of whole numbers");
    *shape = (tensor_shape){.elements = 1};
    const cJSON *side;
    cJSON_ArrayForEach(side, sides) {
        if (shape->rank == MAX_RANK) return fail(err, "\"shape\" has more than %d dimensions", MAX_RANK);
        if (!json_is_count(side, MAX_ELEMENTS)) return fail(err, "\"shape\" must be a list of whole numbers");
        shape->sides[shape->rank++] = (uint64_t)side->valuedouble;
        if (ckd_mul(&shape->elements, shape->elements, (uint64_t)side->valuedouble) || shape->elements > MAX_ELEMENTS)
            return fail(err, "\"shape\" has more than 2^40 elements");
    }
    return true;
}

cJSON *shape_to_json(const tensor_shape *shape) {
    cJSON *sides = must(cJSON_CreateArray());
    for (uint32_t i = 0; i < shape->rank; i++)
        cJSON_AddItemToArray(sides, cJSON_CreateNumber((double)shape->sides[i]));
    return sides;
}

bool shape_equals(const tensor_shape *a, const tensor_shape *b) {
    return a->rank == b->rank && memcmp(a->sides, b->sides, a->rank * sizeof a->sides[0]) == 0;
}

shape_text text_of_shape(const tensor_shape *shape) {
    shape_text out = {"["};
    size_t length = 1;
    for (uint32_t i = 0; i < shape->rank; i++)
        length +=
            (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRIu64, i ? ", " : "", shape->sides[i]);
    out.text[length] = ']';
    return out;
}

uint32_t source_row_of(const qtensor *matrix, uint32_t row) {
    head_order order = matrix->source_order;
    if (!order.head_size) return row;
    uint32_t head = row / order.head_size, element = row % order.head_size, half = order.head_size / 2;
    if (head < order.paired_heads) element = element % half * 2 + element / half;
    if (order.group_queries) {
        uint32_t group = order.group_queries + 2, groups = matrix->layout.rows / order.head_size / group;
        uint32_t queries = groups * order.group_queries;
        head = head < queries ? head / order.group_queries * group + head % order.group_queries
                              : (head - queries) % groups * group + order.group_queries + (head - queries) / groups;
    }
    return head * order.head_size + element;
}

static bool order_fits(head_order order, uint32_t rows) {
    if (!order.head_size) return true;
    uint32_t heads = rows / order.head_size;
    return rows % order.head_size == 0 && order.paired_heads <= heads &&
           (!order.paired_heads || order.head_size % 2 == 0) &&
           (!order.group_queries || heads % (order.group_queries + 2) == 0);
}

static bool transpose_fits(const qtensor *matrix) {
    const tensor_shape *shape = &matrix->shape;
    return !matrix->transposed || (shape->rank >= 2 && shape->sides[shape->rank - 2] == matrix->layout.columns &&
                                   shape->sides[shape->rank - 1] % matrix->layout.rows == 0);
}

bool tensor_measure(qtensor *tensor, qerror *err) {
    if (!tensor->is_matrix) {
        tensor->bytes = ROUND_UP(tensor->shape.elements * tensor->type->bytes, LINE_BYTES);
        return true;
    }
    uint64_t elements;
    if (ckd_mul(&elements, (uint64_t)tensor->layout.rows * tensor->layout.columns, tensor->slices) ||
        elements != tensor->shape.elements || !transpose_fits(tensor))
        return fail(err, "its matrices do not add up to the shape %s", text_of_shape(&tensor->shape).text);
    if (!order_fits(tensor->source_order, tensor->layout.rows))
        return fail(err, "its \"source_order\" does not fit its %" PRIu32 " rows", tensor->layout.rows);
    tensor->bytes = tensor->layout.bytes * tensor->slices;
    return true;
}

static bool order_from_json(const cJSON *object, head_order *order, qerror *err) {
    return json_need_u32(object, "head_size", 1, MAX_MATRIX_SIDE, &order->head_size, err) &&
           json_need_u32(object, "paired_heads", 0, MAX_MATRIX_SIDE, &order->paired_heads, err) &&
           json_need_u32(object, "group_queries", 0, MAX_MATRIX_SIDE, &order->group_queries, err) &&
           (cJSON_GetArraySize(object) == 3 || fail(err, "\"source_order\" must have exactly the three known fields"));
}

static bool matrix_from_json(const cJSON *matrix, qtensor *tensor, qerror *err) {
    encoding stored = {0};
    int codes, scales, inputs;
    uint32_t rows, columns;
    const cJSON *order = json_member(matrix, "source_order");
    if (!json_need_choice(matrix, "codes", code_kind_names, CODE_KINDS, &codes, err) ||
        !json_need_choice(matrix, "scales", scale_kind_names, SCALE_KINDS, &scales, err) ||
        !json_need_choice(matrix, "inputs", input_kind_names, INPUT_KINDS, &inputs, err) ||
        !json_need_u32(matrix, "bits", 1, 32, &stored.bits, err) ||
        !json_need_u32(matrix, "group", 0, MAX_MATRIX_SIDE, &stored.group, err) ||
        !json_need_u32(matrix, "rows", 1, MAX_MATRIX_SIDE, &rows, err) ||
        !json_need_u32(matrix, "columns", 1, MAX_MATRIX_SIDE, &columns, err) ||
        !json_need_u32(matrix, "slices", 1, MAX_MATRIX_SIDE, &tensor->slices, err) ||
        !json_get_bool(matrix, "column_scales", &stored.column_scales, err) ||
        !json_get_bool(matrix, "rotated", &stored.rotated, err) ||
        !json_get_bool(matrix, "reordered", &stored.reordered, err) ||
        !json_get_bool(matrix, "transposed", &tensor->transposed, err) ||
        (order && !order_from_json(order, &tensor->source_order, err)))
        return false;
    /* A field from a later release may change what the bytes mean, so it cannot be skipped. */
    if (cJSON_GetArraySize(matrix) != (order ? 13 : 12))
        return fail(err, "\"matrix\" must have exactly the known fields");
    stored.codes = (code_kind)codes;
    stored.scales = (scale_kind)scales;
    stored.inputs = (input_kind)inputs;
    return matrix_layout_init(&tensor->layout, stored, rows, columns, err);
}

static cJSON *matrix_to_json(const qtensor *tensor) {
    encoding stored = tensor->layout.encoding;
    cJSON *matrix = must(cJSON_CreateObject());
    cJSON_AddStringToObject(matrix, "codes", code_kind_names[stored.codes]);
    cJSON_AddNumberToObject(matrix, "bits", stored.bits);
    cJSON_AddStringToObject(matrix, "scales", scale_kind_names[stored.scales]);
    cJSON_AddNumberToObject(matrix, "group", stored.group);
    cJSON_AddBoolToObject(matrix, "column_scales", stored.column_scales);
    cJSON_AddBoolToObject(matrix, "rotated", stored.rotated);
    cJSON_AddBoolToObject(matrix, "reordered", stored.reordered);
    cJSON_AddStringToObject(matrix, "inputs", input_kind_names[stored.inputs]);
    cJSON_AddNumberToObject(matrix, "slices", tensor->slices);
    cJSON_AddNumberToObject(matrix, "rows", tensor->layout.rows);
    cJSON_AddNumberToObject(matrix, "columns", tensor->layout.columns);
    cJSON_AddBoolToObject(matrix, "transposed", tensor->transposed);
    if (!tensor->source_order.head_size) return matrix;
    cJSON *order = cJSON_AddObjectToObject(matrix, "source_order");
    cJSON_AddNumberToObject(order, "head_size", tensor->source_order.head_size);
    cJSON_AddNumberToObject(order, "paired_heads", tensor->source_order.paired_heads);
    cJSON_AddNumberToObject(order, "group_queries", tensor->source_order.group_queries);
    return matrix;
}

static bool fields_from_json(const cJSON *entry, qtensor *tensor, qerror *err) {
    const char *type = "";
    if (!shape_from_json(json_member(entry, "shape"), &tensor->shape, err) ||
        !json_need_text(entry, "dtype", &type, err) || !json_need_text(entry, "scheme", &tensor->scheme, err) ||
        !json_get_number(entry, "sqnr_db", -1e4, 1e4, &tensor->sqnr_db, err))
        return false;
    tensor->type = dtype_named(type);
    if (!tensor->type) return fail(err, "unknown dtype \"%s\"", type);
    const cJSON *matrix = json_member(entry, "matrix");
    tensor->is_matrix = matrix != NULL;
    return (!matrix || matrix_from_json(matrix, tensor, err)) && tensor_measure(tensor, err);
}

bool tensor_from_json(const cJSON *entry, qtensor *tensor, qerror *err) {
    *tensor = (qtensor){.sqnr_db = INFINITY};
    return json_need_text(entry, "name", &tensor->name, err) &&
           (fields_from_json(entry, tensor, err) || fail_in(err, "tensor %s", tensor->name));
}

cJSON *tensor_to_json(const qtensor *tensor) {
    cJSON *entry = must(cJSON_CreateObject());
    cJSON_AddStringToObject(entry, "name", tensor->name);
    cJSON_AddItemToObject(entry, "shape", shape_to_json(&tensor->shape));
    cJSON_AddStringToObject(entry, "dtype", tensor->type->name);
    cJSON_AddStringToObject(entry, "scheme", tensor->scheme);
    cJSON_AddNumberToObject(entry, "sqnr_db", round(tensor->sqnr_db * 100) / 100); /* infinity prints as null */
    if (tensor->is_matrix) cJSON_AddItemToObject(entry, "matrix", matrix_to_json(tensor));
    return entry;
}
