#include "quantize/import/importer.h"

#include "format/container.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool enter_module(importer *self, const char *name, const char *ending) {
    if (!text_ends_with(name, ending)) return false;
    self->module = arena_format(&self->source->strings, "%.*s", (int)(strlen(name) - strlen(ending)), name);
    return true;
}

bool for_each_module(importer *self, const char *ending, module_step *step, const void *context) {
    const source_list *tensors = &self->source->tensors;
    for (size_t i = 0; i < tensors->count; i++)
        if (enter_module(self, tensors->items[i].name, ending) && !step(self, context)) return false;
    return true;
}

const source_tensor *peek_part(importer *self, const char *ending) {
    char *name = must_format("%s%s", self->module, ending);
    const source_tensor *part = checkpoint_find(self->source, name);
    free(name);
    return part;
}

const source_tensor *take_part(importer *self, const char *ending) {
    const source_tensor *part = peek_part(self, ending);
    if (part) self->is_part[part - self->source->tensors.items] = true;
    return part;
}

static bool check_type(importer *self, const source_tensor *part, const char *type) {
    return !type || (strcmp(type, ANY_FLOAT) == 0 ? part->type->is_float : part->type == dtype_named(type)) ||
           fail(self->err, "the tensor %s is %s; expected %s", part->name, part->type->name, type);
}

bool need_part(importer *self, const char *ending, const char *type, const source_tensor **part) {
    *part = take_part(self, ending);
    return *part ? check_type(self, *part, type)
                 : fail(self->err, "the tensor %s%s is missing, and the quantized weight cannot be read without it",
                        self->module, ending);
}

bool check_shape(importer *self, const source_tensor *part, tensor_shape expected) {
    return shape_equals(&part->shape, &expected) ||
           fail(self->err, "the tensor %s has the shape %s; its quantization implies %s", part->name,
                text_of_shape(&part->shape).text, text_of_shape(&expected).text);
}

bool check_elements(importer *self, const source_tensor *part, uint64_t expected) {
    return part->shape.elements == expected ||
           fail(self->err, "the tensor %s has the shape %s; its quantization implies %" PRIu64 " elements", part->name,
                text_of_shape(&part->shape).text, expected);
}

static bool are_matrix_sides(uint64_t rows, uint64_t columns) {
    return rows && columns && rows <= MAX_MATRIX_SIDE && columns <= MAX_MATRIX_SIDE;
}

bool check_is_matrix(importer *self, const source_tensor *part) {
    return (part->shape.rank == 2 && are_matrix_sides(part->shape.sides[0], part->shape.sides[1])) ||
           fail(self->err, "the tensor %s has the shape %s; of quantized tensors, qpack reads matrices alone",
                part->name, text_of_shape(&part->shape).text);
}

bool holds_only_zeros(importer *self, const source_tensor *part, bool *only_zeros) {
    static const uint8_t zeros[1 << 14] = {0};
    uint8_t piece[sizeof zeros];
    *only_zeros = true;
    for (uint64_t first = 0; *only_zeros && first < part->bytes; first += sizeof piece) {
        size_t size = MIN_OF(sizeof piece, part->bytes - first);
        if (!source_read(part, first, piece, size, self->err)) return false;
        *only_zeros = memcmp(piece, zeros, size) == 0;
    }
    return true;
}

bool weight_set_shape(importer *self, coded_weight *weight, uint64_t rows, uint64_t columns) {
    weight->codes.rows = (uint32_t)rows;
    weight->codes.columns = (uint32_t)columns;
    return are_matrix_sides(rows, columns) ||
           fail(self->err, "the weight of %s is said to be %" PRIu64 " x %" PRIu64 "; expected 1 to %d a side",
                self->module, rows, columns, MAX_MATRIX_SIDE);
}

bool weight_set_byte_codes(importer *self, coded_weight *weight, const source_tensor *codes, uint32_t bits) {
    bool is_signed = codes->type == dtype_named("I8");
    weight->kind = is_signed ? CODES_UNIFORM : CODES_MINIFLOAT;
    weight->codes = (packed_codes){codes, is_signed ? PACKED_SIGNED_BYTES : PACKED_ROWS, .bits = bits};
    return check_is_matrix(self, codes) && weight_set_shape(self, weight, codes->shape.sides[0], codes->shape.sides[1]);
}

static bool need_scales(importer *self, coded_weight *weight, const char *ending, uint64_t band, uint64_t group) {
    const packed_codes *codes = &weight->codes;
    weight->band = (uint32_t)(band ? MIN_OF(band, codes->rows) : codes->rows);
    weight->group = (uint32_t)(group ? MIN_OF(group, codes->columns) : codes->columns);
    return need_part(self, ending, NULL, &weight->scales) &&
           (weight->scales->type == dtype_named("F8_E8M0") || check_type(self, weight->scales, ANY_FLOAT));
}

static uint32_t band_count(const coded_weight *weight) {
    return DIV_UP(weight->codes.rows, weight->band);
}

/* Libraries differ in whether they keep the sides that are 1. */
static bool check_grid(importer *self, const coded_weight *weight, const source_tensor *part) {
    uint64_t bands = band_count(weight), groups = coded_groups(weight);
    return (groups == 1 && part->shape.rank < 2 && part->shape.elements == bands) ||
           check_shape(self, part, (tensor_shape){2, {bands, groups}, 0});
}

bool weight_set_scales(importer *self, coded_weight *weight, const char *ending, uint64_t band, uint64_t group) {
    if (!need_scales(self, weight, ending, band, group)) return false;
    weight->scale_steps = (grid_steps){.band_step = coded_groups(weight), .group_step = 1};
    return check_grid(self, weight, weight->scales);
}

bool weight_set_transposed_scales(importer *self, coded_weight *weight, const char *ending, uint64_t group) {
    weight->scale_steps = (grid_steps){.band_step = 1, .group_step = weight->codes.rows};
    return need_scales(self, weight, ending, 1, group) &&
           check_shape(self, weight->scales, (tensor_shape){2, {coded_groups(weight), weight->codes.rows}, 0});
}

bool weight_set_byte_zeros(importer *self, coded_weight *weight, const char *ending) {
    const source_tensor *zeros = take_part(self, ending);
    bool is_symmetric = true;
    if (zeros && !holds_only_zeros(self, zeros, &is_symmetric)) return false;
    if (is_symmetric) return true;
    if (weight->kind != CODES_UNIFORM)
        return fail(self->err, "the tensor %s gives float codes a zero point, which is not implemented", zeros->name);
    weight->zeros =
        (packed_codes){zeros, PACKED_SIGNED_BYTES, weight->codes.bits, band_count(weight), coded_groups(weight)};
    return check_type(self, zeros, "I8") && check_grid(self, weight, zeros);
}

static void describe_order(coded_weight *weight, const uint32_t *column_groups) {
    uint32_t *sizes = must_alloc(coded_groups(weight), sizeof *sizes), columns = weight->codes.columns;
    bool is_in_order = true;
    for (uint32_t column = 0; column < columns; column++) {
        uint32_t group = column_groups[column];
        is_in_order &= group == column / weight->group;
        weight->has_uneven_groups |= ++sizes[group] > MIN_OF(weight->group, columns - group * weight->group);
    }
    free(sizes);
    if (is_in_order)
        weight->group_index = NULL;
    else
        weight->order_checksum = qm_checksum(column_groups, columns * sizeof *column_groups);
}

bool weight_set_group_index(importer *self, coded_weight *weight, const char *ending) {
    const source_tensor *index = weight->group_index = take_part(self, ending);
    if (!index) return true;
    if (!check_type(self, index, "I32") || !check_elements(self, index, weight->codes.columns)) return false;
    uint32_t *column_groups = must_alloc(weight->codes.columns, sizeof *column_groups);
    bool ok = coded_read_group_index(weight, column_groups, self->err);
    if (ok) describe_order(weight, column_groups);
    free(column_groups);
    return ok;
}

bool weight_hand_in(importer *self, coded_weight *weight) {
    checkpoint *source = self->source;
    weight->cache = source->codes;
    self->made[weight->codes.tensor - source->tensors.items] =
        coded_as_floats(weight, arena_format(&source->strings, "%s.weight", self->module), &source->strings);
    return true;
}

bool refuse_setting(importer *self, const char *key, const cJSON *value, const char *expected) {
    char *text = value ? must(cJSON_PrintUnformatted(value)) : NULL;
    error_set(self->err, "%s: \"%s\" is %.200s, which is not implemented; expected %s", self->where, key,
              text ? text : "missing", expected);
    cJSON_free(text);
    return false;
}

bool check_setting(importer *self, const cJSON *object, const char *key, const char *choices) {
    const cJSON *value = json_member(object, key);
    const char *text = json_text(object, key);
    for (const char *choice = choices; text && *choice; choice += strspn(choice, ", ")) {
        size_t length = strcspn(choice, ",");
        if (strlen(text) == length && strncasecmp(text, choice, length) == 0) return true;
        choice += length;
    }
    return !value || refuse_setting(self, key, value, choices);
}

bool get_size_setting(importer *self, const cJSON *object, const char *key, uint32_t *size) {
    if (cJSON_GetNumberValue(json_member(object, key)) != -1)
        return json_get_u32(object, key, 1, MAX_MATRIX_SIDE, size, self->err) || fail_in(self->err, "%s", self->where);
    *size = 0;
    return true;
}

bool get_block_setting(importer *self, const cJSON *object, const char *key, uint32_t *rows, uint32_t *columns) {
    const cJSON *list = json_member(object, key);
    tensor_shape block;
    if (!list) return true;
    if (!shape_from_json(list, &block, self->err) || block.rank != 2 ||
        !are_matrix_sides(block.sides[0], block.sides[1]))
        return refuse_setting(self, key, list, "the two sides of a block");
    *rows = (uint32_t)block.sides[0];
    *columns = (uint32_t)block.sides[1];
    return true;
}

void drop_activation_scales(importer *self) {
    static const char *const endings[] = {".input_scale",       ".input_zero_point", ".output_scale",
                                          ".output_zero_point", ".activation_scale", ".kv_scale",
                                          ".q_scale",           ".q_zero_point",     ".k_scale",
                                          ".k_zero_point",      ".v_scale",          ".v_zero_point"};
    const source_list *tensors = &self->source->tensors;
    for (size_t i = 0; i < tensors->count; i++)
        for (size_t e = 0; e < COUNT_OF(endings); e++)
            if (text_ends_with(tensors->items[i].name, endings[e]))
                self->is_part[i] = self->source->omits_activations = true;
}
