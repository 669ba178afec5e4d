/* optimum-quanto's layouts. A map beside the weights names each module's type. */
#include "quantize/import/importer.h"

#include <string.h>

#define MAP_FILE "quantization_map.json"
#define WRAPPERS_MAP_FILE "quanto_qmap.json"

static bool read_bytes(importer *self, const char *type) {
    coded_weight weight = {.method = "quanto"};
    const source_tensor *codes;
    return need_part(self, ".weight._data", type, &codes) && weight_set_byte_codes(self, &weight, codes, 8) &&
           weight_set_scales(self, &weight, ".weight._scale", 1, 0) && weight_hand_in(self, &weight);
}

/* What is stored has a row for each group. That is the weight's shape if no wider row has such groups. */
static void guess_shape(importer *self, coded_weight *weight) {
    const source_tensor *bias = peek_part(self, ".bias");
    uint64_t elements = (uint64_t)weight->codes.rows * weight->codes.columns;
    weight->lacks_shape = weight->group % BLOCK_COLUMNS == 0 && weight->group <= 128;
    if (weight->lacks_shape && bias && bias->shape.elements)
        coded_set_shape(weight, bias->shape.elements, elements / bias->shape.elements);
}

static bool read_slabs(importer *self, uint32_t bits) {
    coded_weight weight = {"quanto", CODES_UNIFORM, .codes = {.packing = PACKED_SLABS, .bits = bits},
                           .offsets_are_shifts = true};
    const source_tensor *codes, *scales;
    if (!need_part(self, ".weight._data._data", "U8", &codes) || !check_is_matrix(self, codes) ||
        !need_part(self, ".weight._scale", ANY_FLOAT, &scales) ||
        !need_part(self, ".weight._shift", ANY_FLOAT, &weight.offsets))
        return false;
    uint64_t groups = scales->shape.elements, width = codes->shape.sides[1];
    weight.codes.tensor = codes;
    if (!weight_set_shape(self, &weight, groups, width) || !weight_set_scales(self, &weight, ".weight._scale", 1, 0) ||
        !check_shape(self, weight.offsets, scales->shape) ||
        !check_shape(self, codes, (tensor_shape){2, {DIV_UP(groups, 8 / bits), width}, 0}))
        return false;
    weight.offset_steps = weight.scale_steps;
    guess_shape(self, &weight);
    return weight_hand_in(self, &weight);
}

static bool read_module(importer *self, const cJSON *entry) {
    const char *type = json_text(entry, "weights"), *activations = json_text(entry, "activations");
    self->module = entry->string;
    take_part(self, ".input_scale");
    take_part(self, ".output_scale");
    if (activations && strcmp(activations, "none") != 0) self->source->omits_activations = true;
    if (!type) type = "";
    if (strcmp(type, "none") == 0) return true;
    if (peek_part(self, ".weight"))
        return fail(self->err, "%s names %s, whose weight is still in floats; call freeze() before saving", self->where,
                    self->module);
    if (strcmp(type, "qint2") == 0) return read_slabs(self, 2);
    if (strcmp(type, "qint4") == 0) return read_slabs(self, 4);
    if (strcmp(type, "qint8") == 0) return read_bytes(self, "I8");
    if (strcmp(type, "qfloat8") == 0 || strcmp(type, "qfloat8_e4m3fn") == 0) return read_bytes(self, "F8_E4M3");
    return refuse_setting(self, self->module, entry, "the weights qint2, qint4, qint8 or qfloat8_e4m3fn");
}

bool import_quanto(importer *self) {
    self->where = checkpoint_file(self->source, WRAPPERS_MAP_FILE) ? WRAPPERS_MAP_FILE : MAP_FILE;
    cJSON *map;
    bool ok = checkpoint_read_json(self->source, self->where, &map, self->err) &&
              (map || fail(self->err, MAP_FILE " is missing, and optimum-quanto's weights cannot be read without it"));
    for (const cJSON *entry = ok ? map->child : NULL; ok && entry; entry = entry->next)
        ok = read_module(self, entry);
    cJSON_Delete(map);
    return ok;
}
