/* bitsandbytes: NF4 and FP4 in blocks, with or without nested scales, or else LLM.int8(). */
#include "format/export/module_names.h"
#include "format/export/repack.h"
#include "format/tables.h"

#include <string.h>

enum { WIDEST_BLOCK = 4096, INT8_REACH = 127 };

static bool is_4_bit(const linear_layer *layer) {
    return layer->encoding.codes == CODES_TABLE;
}

static bool has_table(const linear_layer *layer, const float levels[TABLE_ENTRIES]) {
    const float *table = (const float *)(const void *)layer->matrix;
    for (size_t i = 0; i < TABLE_ENTRIES; i++)
        if (table[i] != levels[i]) return false;
    return true;
}

/* NULL for any other table. The library's kernels go by this name, whatever table the checkpoint holds. */
static const char *table_name(const linear_layer *layer) {
    return has_table(layer, nf4_levels) ? "nf4" : has_table(layer, fp4_levels) ? "fp4" : NULL;
}

static const char *objection_to_table(const linear_layer *layer) {
    for (uint32_t slice = 1; slice < layer->tensor->slices; slice++)
        if (memcmp(layer->matrix + slice * layer->tensor->layout.bytes, layer->matrix, sizeof nf4_levels) != 0)
            return "it has one table a layer";
    if (!table_name(layer)) return "its tables are NF4 and FP4";
    if (layer->columns % BLOCK_COLUMNS)
        return "its blocks run on from row to row, and none of their sizes divides a row";
    return layer->encoding.inputs == INPUTS_FLOAT ? NULL : "it does not round inputs at 4 bits";
}

static const char *objection(const linear_layer *layer) {
    encoding stored = layer->encoding;
    if (!is_4_bit(layer) && (stored.codes != CODES_UNIFORM || stored.bits != 8)) return "it has NF4, FP4 and int8";
    if (stored.reordered) return "it has no act-order, which gptq has";
    if (layer->facts & HAS_OFFSET) return "it has no offsets";
    if (is_4_bit(layer)) return objection_to_table(layer);
    if (!layer_is_per_row(layer)) return "its int8 has one scale a row";
    bool rounds_alike = stored.inputs == INPUTS_INT8_OUTLIERS || stored.inputs == INPUTS_INT8;
    return rounds_alike ? NULL : "its int8 always rounds the inputs to a symmetric grid";
}

static short_text nearest(const linear_layer *layer) {
    if (layer->encoding.bits > 5 || layer->columns % BLOCK_COLUMNS) return (short_text){"llm-int8"};
    return is_4_bit(layer) && has_table(layer, fp4_levels) ? (short_text){"fp4"} : (short_text){"nf4"};
}

/* Nested scales are shared along the stored rows of a slice. Where the library would count otherwise, each scale is
 * written out as the float that it stands for. */
static bool keeps_nesting(const linear_layer *layer) {
    const qtensor *tensor = layer->tensor;
    return layer->encoding.scales == SCALES_NESTED && tensor->slices == 1 && !tensor->source_order.head_size &&
           layer_groups(layer) == tensor->layout.groups;
}

static bool describe(export_plan *plan, qerror *err) {
    linear_layer *first = plan->layers;
    for (linear_layer *layer = first; layer < first + plan->layer_count; layer++) {
        if (layer->encoding.inputs != first->encoding.inputs)
            return refuse_mixture(plan, layer, first, "a model is all in 4 bits or all in one kind of int8",
                                  nearest(is_4_bit(first) ? layer : first), err);
        if (is_4_bit(layer)) layer->group = common_divisor(layer->group, WIDEST_BLOCK);
    }
    cJSON *config = plan->description;
    cJSON_AddStringToObject(config, "quant_method", "bitsandbytes");
    cJSON_AddBoolToObject(config, "load_in_4bit", is_4_bit(first));
    cJSON_AddBoolToObject(config, "load_in_8bit", !is_4_bit(first));
    cJSON_AddItemToObject(config, "llm_int8_skip_modules", skip_list(plan->float_modules, plan->float_module_count));
    if (is_4_bit(first)) {
        cJSON_AddStringToObject(config, "bnb_4bit_quant_type", table_name(first));
        cJSON_AddBoolToObject(config, "bnb_4bit_use_double_quant", keeps_nesting(first));
    } else { /* with its decimal point, since transformers refuses an integer */
        double threshold = first->encoding.inputs == INPUTS_INT8 ? 0 : OUTLIER_THRESHOLD;
        cJSON_AddRawToObject(config, "llm_int8_threshold", arena_format(&plan->memory, "%.1f", threshold));
    }
    return true;
}

static void fill_nibbles(const unpacked_layer *layer, const export_part *part, void *out) {
    const uint8_t *codes = layer->codes;
    uint8_t *bytes = out;
    size_t count = part->shape.elements;
#pragma omp parallel for simd
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(codes[2 * i] << TABLE_BITS | codes[2 * i + 1]);
}

static void fill_scale_codes(const unpacked_layer *unpacked, const export_part *, void *out) {
    const matrix_layout *layout = &unpacked->layer->tensor->layout;
    uint8_t *bytes = out;
#pragma omp parallel for
    for (uint32_t row = 0; row < layout->rows; row++) {
        const uint8_t *entries = unpacked->layer->matrix + panel_offset(layout, row / PANEL_ROWS) + row % PANEL_ROWS;
        for (size_t group = 0; group < layout->groups; group++)
            bytes[(size_t)row * layout->groups + group] = entries[group * layout->group_bytes];
    }
}

static void fill_row_maxima(const unpacked_layer *layer, const export_part *, void *out) {
    float *maxima = out;
    for (size_t row = 0; row < layer->rows; row++)
        maxima[row] = layer->scales[row] * INT8_REACH;
}

static const nested_scales *nested_of(const linear_layer *layer) {
    return (const nested_scales *)(const void *)(layer->matrix + layer->tensor->layout.nested_offset);
}

static void add_state(export_plan *plan, export_item *item) {
    const linear_layer *layer = item->layer;
    const char *nesting = "";
    if (keeps_nesting(layer))
        nesting = arena_format(&plan->memory,
                               ", \"nested_blocksize\": %d, \"nested_dtype\": \"float32\", \"nested_offset\": %.16e",
                               NESTED_RUN, (double)nested_of(layer)->mean);
    const char *state = arena_format(
        &plan->memory, "{\"quant_type\": \"%s\", \"blocksize\": %u, \"dtype\": \"float32\", \"shape\": [%u, %u]%s}",
        table_name(layer), layer->group, layer->rows, layer->columns, nesting);
    add_constant(plan, item, arena_format(&plan->memory, "weight.quant_state.bitsandbytes__%s", table_name(layer)),
                 "U8", vector_shape(strlen(state)), state);
}

static void list_4_bit_parts(export_plan *plan, export_item *item) {
    const linear_layer *layer = item->layer;
    uint64_t blocks = (uint64_t)layer->rows * layer_groups(layer);
    add_part(plan, item, "weight", "U8", table_shape((uint64_t)layer->rows * layer->columns / 2, 1), fill_nibbles);
    add_constant(plan, item, "weight.quant_map", "F32", vector_shape(TABLE_ENTRIES), layer->matrix);
    add_state(plan, item);
    if (!keeps_nesting(layer)) {
        add_part(plan, item, "weight.absmax", "F32", vector_shape(blocks), fill_scales);
        return;
    }
    const nested_scales *nested = nested_of(layer);
    add_part(plan, item, "weight.absmax", "U8", vector_shape(blocks), fill_scale_codes);
    add_constant(plan, item, "weight.nested_quant_map", "F32", vector_shape(NESTED_MAP_ENTRIES), nested->map);
    add_constant(plan, item, "weight.nested_absmax", "F32", vector_shape(DIV_UP(blocks, NESTED_RUN)), nested + 1);
}

static void list_parts(export_plan *plan, export_item *item) {
    static const uint8_t row_major = 0;
    const linear_layer *layer = item->layer;
    if (is_4_bit(layer)) {
        list_4_bit_parts(plan, item);
        return;
    }
    add_part(plan, item, "weight", "I8", table_shape(layer->rows, layer->columns), fill_signed_bytes);
    add_part(plan, item, "SCB", "F32", vector_shape(layer->rows), fill_row_maxima);
    add_constant(plan, item, "weight_format", "U8", (tensor_shape){.elements = 1}, &row_major);
}

const export_target bitsandbytes_target = {
    .name = "bitsandbytes",
    .takes_transposed = true,
    .takes_head = true,
    .is_float32 = true, /* transformers casts none of these checkpoints' weights, so they must agree */
    .is_in_config = true,
    .objection = objection,
    .nearest = nearest,
    .describe = describe,
    .list_parts = list_parts,
};
