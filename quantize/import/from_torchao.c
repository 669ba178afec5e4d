/* torchao's tensor subclasses. Each describes itself, in a pickle or in a safetensors header, so the config is not
 * needed. */
#include "quantize/import/importer.h"

#include <string.h>

/* The subclass being read. */
typedef struct {
    const cJSON *attributes;
    uint32_t band, group; /* its block_size */
    coded_weight weight;
} subclass;

/* The ending of an attribute's tensor, which a pickle and a safetensors file spell differently. */
static const char *ending_of(importer *self, const char *attribute) {
    bool is_flat = peek_part(self, "._weight_qdata") || peek_part(self, "._weight_scale");
    return arena_format(&self->source->strings, is_flat ? "._weight_%s" : ".weight.%s", attribute);
}

static bool refuse_subclass(importer *self, const char *problem) {
    return fail(self->err, "the tensor %s.weight %s, which is not implemented", self->module, problem);
}

static bool set_shape(importer *self, subclass *tensor) {
    uint32_t rows = 0, columns = 0;
    return get_block_setting(self, tensor->attributes, "shape", &rows, &columns) &&
           weight_set_shape(self, &tensor->weight, rows, columns) &&
           (tensor->band == 1 || refuse_subclass(self, "has blocks of several rows"));
}

static bool read_bytes(importer *self, subclass *tensor, const char *type, uint32_t bits) {
    const source_tensor *codes;
    return need_part(self, ending_of(self, "qdata"), type, &codes) &&
           weight_set_byte_codes(self, &tensor->weight, codes, bits) &&
           weight_set_scales(self, &tensor->weight, ending_of(self, "scale"), tensor->band, tensor->group) &&
           weight_set_byte_zeros(self, &tensor->weight, ending_of(self, "zero_point"));
}

/* Of the ways to round inputs, ours are those with a dynamic scale for each token. */
static void set_inputs(importer *self, subclass *tensor, input_kind symmetric) {
    const cJSON *rounding = json_member(json_member(tensor->attributes, "act_quant_kwargs"), "_data");
    const char *granularity = json_text(json_member(rounding, "granularity"), "_type");
    const cJSON *mapping = json_member(json_member(rounding, "mapping_type"), "_data");
    const cJSON *kind = cJSON_IsArray(mapping) ? mapping->child : mapping; /* a pickle has its number */
    bool is_symmetric =
        !kind || (cJSON_IsString(kind) ? strcmp(kind->valuestring, "SYMMETRIC") == 0 : kind->valueint == 1);
    bool is_static = take_part(self, ending_of(self, "act_quant_scale"));
    take_part(self, ending_of(self, "act_quant_zero_point"));
    if (granularity && strcmp(granularity, "PerRow") == 0 && is_symmetric && !is_static &&
        !cJSON_IsTrue(json_member(rounding, "reduce_range")))
        tensor->weight.inputs = symmetric;
    else if (rounding)
        self->source->omits_activations = true;
}

static bool read_int8(importer *self, subclass *tensor) {
    set_inputs(self, tensor, INPUTS_INT8);
    return read_bytes(self, tensor, "I8", 8);
}

static bool read_float8(importer *self, subclass *tensor) {
    set_inputs(self, tensor, INPUTS_FLOAT8);
    return read_bytes(self, tensor, "F8_E4M3", 8);
}

static bool read_intx(importer *self, subclass *tensor) {
    const char *type = json_text(json_member(tensor->attributes, "target_dtype"), "_data");
    if (!type || !text_starts_with(type, "int") || type[3] < '1' || type[3] > '8' || type[4])
        return refuse_subclass(self, "has another target_dtype than int1 to int8");
    if (json_member(tensor->attributes, "activation_quantization")) tensor->weight.inputs = INPUTS_INT8_ASYMMETRIC;
    const source_tensor *zeros;
    return need_part(self, ending_of(self, "zero_point"), NULL, &zeros) &&
           read_bytes(self, tensor, "I8", (uint32_t)(type[3] - '0'));
}

static bool read_int4(importer *self, subclass *tensor) {
    coded_weight *weight = &tensor->weight;
    packed_codes *codes = &weight->codes;
    const char *activations = json_text(json_member(tensor->attributes, "activation_dtype"), "_data");
    if (activations && strcmp(activations, "bfloat16") != 0) self->source->omits_activations = true;
    *codes = (packed_codes){.packing = PACKED_SIGNED_NIBBLES, .bits = 4};
    if (!set_shape(self, tensor) || !need_part(self, ending_of(self, "qdata"), "I8", &codes->tensor) ||
        !check_shape(self, codes->tensor, (tensor_shape){2, {codes->rows, DIV_UP(codes->columns, 2)}, 0}) ||
        !weight_set_transposed_scales(self, weight, ending_of(self, "scale"), tensor->group))
        return false;
    weight->offset_steps = weight->scale_steps;
    return need_part(self, ending_of(self, "zero_point"), ANY_FLOAT, &weight->offsets) &&
           check_shape(self, weight->offsets, weight->scales->shape);
}

/* Both tensors are padded, and each scale is followed by its offset. */
static bool read_tiles(importer *self, subclass *tensor, const char *codes_name, const char *scales_name) {
    coded_weight *weight = &tensor->weight;
    packed_codes *codes = &weight->codes;
    *codes = (packed_codes){.packing = PACKED_TILES, .bits = 4};
    if (!set_shape(self, tensor) || !need_part(self, ending_of(self, codes_name), "I32", &codes->tensor) ||
        !need_part(self, ending_of(self, scales_name), ANY_FLOAT, &weight->scales))
        return false;
    const tensor_shape *tiles = &codes->tensor->shape;
    uint64_t rows = 8 * tiles->sides[0], columns = BLOCK_COLUMNS * tiles->sides[1] * tiles->sides[3];
    if (tiles->rank != 4 || tiles->sides[2] != 32 || rows < codes->rows || columns < codes->columns)
        return fail(self->err, "the tensor %s has the shape %s, which is not that of tinygemm's tiles for this weight",
                    codes->tensor->name, text_of_shape(tiles).text);
    weight->band = 1;
    weight->group = tensor->group;
    weight->offsets = weight->scales;
    weight->scale_steps = (grid_steps){0, 2, 2 * rows};
    weight->offset_steps = (grid_steps){1, 2, 2 * rows};
    return check_shape(self, weight->scales, (tensor_shape){3, {DIV_UP(columns, weight->group), rows, 2}, 0});
}

static bool read_tiled_int4(importer *self, subclass *tensor) {
    return read_tiles(self, tensor, "qdata", "scale_and_zero");
}

static bool is_class(const cJSON *description, const char *name) {
    const char *type = json_text(description, "_type");
    return type && strcmp(type, name) == 0;
}

/* The one class of earlier releases, which leaves the layout to another inside it. */
static bool read_affine(importer *self, subclass *tensor) {
    const cJSON *inner = json_member(tensor->attributes, "tensor_impl");
    const source_tensor *codes;
    if (cJSON_IsTrue(json_member(json_member(inner, "_data"), "transposed")))
        return refuse_subclass(self, "is transposed");
    if (is_class(inner, "TensorCoreTiledAQTTensorImpl"))
        return read_tiles(self, tensor, "tensor_impl.packed_weight", "tensor_impl.scale_and_zero");
    if (!is_class(inner, "PlainAQTTensorImpl"))
        return refuse_setting(self, "tensor_impl", json_member(inner, "_type"), "the plain or the tensor core layout");
    const source_tensor *zeros = peek_part(self, ".weight.tensor_impl.zero_point");
    if (zeros && zeros->type->is_float) return refuse_subclass(self, "has plain codes with float zero points");
    return need_part(self, ".weight.tensor_impl.int_data", "I8", &codes) &&
           weight_set_byte_codes(self, &tensor->weight, codes, 8) &&
           weight_set_scales(self, &tensor->weight, ".weight.tensor_impl.scale", tensor->band, tensor->group) &&
           weight_set_byte_zeros(self, &tensor->weight, ".weight.tensor_impl.zero_point");
}

/* A safetensors header lists the optional tensors too, so that a missing one shows. */
static bool check_listed_parts(importer *self, const cJSON *description) {
    const cJSON *name;
    const source_tensor *part;
    cJSON_ArrayForEach(name, json_member(description, "_tensor_data_names")) {
        if (cJSON_IsString(name) && !need_part(self, ending_of(self, name->valuestring), NULL, &part)) return false;
    }
    return !peek_part(self, ending_of(self, "act_pre_scale")) || refuse_subclass(self, "has an act_pre_scale");
}

static bool read_subclass(importer *self, const cJSON *description) {
    static const struct {
        const char *name;
        bool (*read)(importer *self, subclass *tensor);
    } classes[] = {
        {"Int8Tensor", read_int8},
        {"Int4Tensor", read_int4},
        {"Int4TilePackedTo4dTensor", read_tiled_int4},
        {"Float8Tensor", read_float8},
        {"IntxUnpackedToInt8Tensor", read_intx},
        {"AffineQuantizedTensor", read_affine},
    };
    subclass tensor = {json_member(description, "_data"), .weight = {"torchao", .kind = CODES_UNIFORM}};
    self->where = arena_format(&self->source->strings, "the tensor %s", description->string);
    if (!enter_module(self, description->string, ".weight"))
        return fail(self->err, "%s is quantized, but is no module's weight, which is not implemented", self->where);
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (is_class(description, classes[i].name))
            return get_block_setting(self, tensor.attributes, "block_size", &tensor.band, &tensor.group) &&
                   check_listed_parts(self, description) && classes[i].read(self, &tensor) &&
                   weight_hand_in(self, &tensor.weight);
    return fail(self->err, "%s is torchao's %s, which is not implemented", self->where,
                json_text(description, "_type"));
}

bool import_torchao(importer *self) {
    for (const cJSON *entry = self->source->descriptions->child; entry; entry = entry->next)
        if (json_text(entry, "_type") && !read_subclass(self, entry)) return false;
    return true;
}
