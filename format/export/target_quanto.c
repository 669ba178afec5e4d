/* optimum-quanto: 2 or 4 bits with real offsets, and int8 or float8 with a scale a row. It computes in the type of its
 * scales and cannot change that later, so all is float32, in which it gives our logits. */
#include "format/export/repack.h"
#include "format/foreign.h"

#include <string.h>

/* The only group that the library would expect. */
static uint32_t group_for(const linear_layer *layer) {
    uint32_t group = layer->encoding.bits < 8 ? quanto_group(layer->columns) : 0;
    return group ? group : layer->columns;
}

/* NULL if the library has no such type. */
static const char *type_name(encoding stored) {
    if (stored.codes == CODES_MINIFLOAT) return stored.bits == 8 ? "qfloat8_e4m3fn" : NULL;
    if (stored.codes != CODES_UNIFORM) return NULL;
    return stored.bits == 8 ? "qint8" : stored.bits == 4 ? "qint4" : stored.bits == 2 ? "qint2" : NULL;
}

static const char *objection(const linear_layer *layer) {
    encoding stored = layer->encoding;
    if (!type_name(stored)) return "it has even grids of 2, 4 and 8 bits, and float8";
    if (stored.reordered) return "it has no act-order, which gptq has";
    if (stored.inputs != INPUTS_FLOAT) return "it does not round inputs token by token";
    if (!layer_is_per_row(layer) && stored.group % group_for(layer))
        return stored.bits == 8 ? "it has one scale a row at 8 bits" : "it derives another group from the row's length";
    if (stored.bits == 8) return layer->facts & HAS_OFFSET ? "it has no offsets at 8 bits" : NULL;
    return layer->facts & HAS_SHIFT_BEYOND_F32 ? "the value of code 0 is not exact in float32" : NULL;
}

static short_text nearest(const linear_layer *layer) {
    uint32_t bits = layer->encoding.bits;
    if (layer->encoding.codes == CODES_MINIFLOAT) return (short_text){"float8wo"};
    return bits > 4 ? (short_text){"int8wo"} : bits > 2 ? (short_text){"qint4"} : (short_text){"qint2"};
}

/* The library renames nothing, and silently leaves uninitialized what it does not find under a module's name. */
static bool is_loaded_by_name(const char *name, bool is_embedding) {
    if (strstr(name, ".experts.") || strstr(name, ".language_model.")) return false;
    return text_starts_with(name, "model.") || (strcmp(name, "lm_head.weight") == 0 && !is_embedding);
}

static bool describe(export_plan *plan, qerror *err) {
    for (size_t i = 0; i < plan->item_count; i++)
        if (!is_loaded_by_name(plan->items[i].tensor->name, i == 0))
            return fail(err,
                        "%s: quanto would not find %s, as it loads only dense text models under the names of their "
                        "modules; export to another format",
                        qfile_path(plan->file), plan->items[i].tensor->name);
    for (linear_layer *layer = plan->layers; layer < plan->layers + plan->layer_count; layer++) {
        layer->group = group_for(layer);
        cJSON *entry = cJSON_AddObjectToObject(plan->description, layer->name);
        cJSON_AddStringToObject(entry, "weights", type_name(layer->encoding));
        cJSON_AddStringToObject(entry, "activations", "none");
    }
    return true;
}

/* The codes are cut into slabs of the part's size, which share its bytes from the low bits up. */
static void fill_slabs(const unpacked_layer *layer, const export_part *part, void *out) {
    size_t count = layer->rows * layer->columns, slab = part->shape.elements;
    uint8_t *bytes = memset(out, 0, slab);
    for (size_t first = 0, shift = 0; first < count; first += slab, shift += layer->layer->encoding.bits) {
        const uint8_t *codes = layer->codes + first;
        size_t length = MIN_OF(slab, count - first);
#pragma omp parallel for simd
        for (size_t i = 0; i < length; i++)
            bytes[i] |= (uint8_t)(codes[i] << shift);
    }
}

static void fill_shifts(const unpacked_layer *layer, const export_part *part, void *out) {
    memcpy(out, layer->shifts, part_bytes(part));
}

static void list_parts(export_plan *plan, export_item *item) {
    static const float one = 1;
    const linear_layer *layer = item->layer;
    uint64_t groups = (uint64_t)layer->rows * layer_groups(layer), bits = layer->encoding.bits;
    tensor_shape codes = table_shape(DIV_UP(groups * bits, 8), layer->group), scalar = {.elements = 1};
    if (bits < 8) {
        add_part(plan, item, "weight._data._data", "U8", codes, fill_slabs);
        add_part(plan, item, "weight._shift", "F32", table_shape(groups, 1), fill_shifts);
    } else if (layer->encoding.codes == CODES_MINIFLOAT) {
        add_part(plan, item, "weight._data", "F8_E4M3", codes, fill_codes);
    } else {
        add_part(plan, item, "weight._data", "I8", codes, fill_signed_bytes);
    }
    add_part(plan, item, "weight._scale", "F32", table_shape(groups, 1), fill_scales);
    add_constant(plan, item, "input_scale", "F32", scalar, &one);
    add_constant(plan, item, "output_scale", "F32", scalar, &one);
}

const export_target quanto_target = {
    .name = "quanto",
    .takes_head = true,
    .is_float32 = true,
    .files = {"quanto_qmap.json", "quantization_map.json"}, /* for from_pretrained(), and for requantize() */
    .objection = objection,
    .nearest = nearest,
    .describe = describe,
    .list_parts = list_parts,
};
