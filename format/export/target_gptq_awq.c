/* GPTQ's checkpoints and AutoAWQ's "GEMM" ones. Both hold one width and group size for the whole model, f16 scales and
 * integer zero points, all transposed. They differ in how the codes are packed. */
#include "format/export/integer_grids.h"
#include "format/export/module_names.h"
#include "format/export/repack.h"
#include "format/foreign.h"

#include <stdlib.h>

enum { AWQ_BITS = 4, AWQ_WORD_FIELDS = 8, WORD_BITS = 32 };

static uint32_t gptq_bits_for(uint32_t bits) {
    return bits > 4 ? 8 : MAX_OF(bits, 2);
}

static bool has_whole_words(const linear_layer *layer) {
    return layer->rows % WORD_BITS == 0 && layer->columns % WORD_BITS == 0;
}

static const char *common_objection(const linear_layer *layer) {
    if (!has_whole_words(layer)) return "its kernels need rows and columns in multiples of 32";
    const char *reason = objection_to_grid(layer);
    if (reason) return reason;
    if (layer->encoding.inputs != INPUTS_FLOAT) return "it does not round inputs";
    return layer->facts & HAS_SCALE_BEYOND_F16 ? "its scales are f16, and this layer's do not fit" : NULL;
}

static const char *gptq_objection(const linear_layer *layer) {
    const char *reason = common_objection(layer);
    uint32_t bits = layer->encoding.bits;
    return reason || gptq_bits_for(bits) == bits ? reason : "it has 2, 3, 4 or 8 bits";
}

static const char *awq_objection(const linear_layer *layer) {
    const char *reason = common_objection(layer);
    if (reason) return reason;
    if (layer->encoding.reordered) return "it has no act-order, which gptq has";
    return layer->encoding.bits == AWQ_BITS ? NULL : "it has 4 bits";
}

static short_text gptq_nearest(const linear_layer *layer) {
    return has_whole_words(layer) ? zero_point_scheme(layer, gptq_bits_for(layer->encoding.bits)) : (short_text){""};
}

static short_text awq_nearest(const linear_layer *layer) {
    return has_whole_words(layer) ? zero_point_scheme(layer, AWQ_BITS) : (short_text){""};
}

static unsigned facts_of_all(const export_plan *plan) {
    unsigned facts = 0;
    for (size_t i = 0; i < plan->layer_count; i++)
        facts |= plan->layers[i].facts;
    return facts;
}

static void note_rounded_scales(export_plan *plan) {
    const char *first = NULL;
    size_t count = 0;
    for (const linear_layer *layer = plan->layers; layer < plan->layers + plan->layer_count; layer++)
        if (layer->facts & HAS_SCALE_BELOW_F16 && !count++) first = layer->tensor->name;
    if (count)
        buffer_printf(&plan->notes, "scales below 2^-14 are rounded to f16 in %zu of the layers, first in %s\n", count,
                      first);
}

/* Gives all layers the widest group that suits each. Whole rows are cut too, since some kernels fail on them. */
static uint32_t unify_groups(export_plan *plan) {
    uint32_t group = WIDEST_KERNEL_GROUP;
    for (size_t i = 0; i < plan->layer_count; i++)
        group = common_divisor(group, plan->layers[i].group);
    for (size_t i = 0; i < plan->layer_count; i++)
        plan->layers[i].group = group;
    return group;
}

static void describe_grid(export_plan *plan) {
    cJSON_AddStringToObject(plan->description, "quant_method", plan->target->name);
    cJSON_AddNumberToObject(plan->description, "bits", plan->layers[0].encoding.bits);
    cJSON_AddNumberToObject(plan->description, "group_size", unify_groups(plan));
    note_rounded_scales(plan);
}

static bool awq_describe(export_plan *plan, qerror *) {
    describe_grid(plan);
    cJSON_AddTrueToObject(plan->description, "zero_point");
    cJSON_AddStringToObject(plan->description, "version", "gemm");
    cJSON_AddItemToObject(plan->description, "modules_to_not_convert",
                          skip_list(plan->float_modules, plan->float_module_count));
    return true;
}

/* transformers and vLLM quantize every linear module of the layers unless a list names them, and GPTQModel unless
 * "dynamic" excludes them. */
static void name_gptq_modules(export_plan *plan) {
    cJSON *quantized = must(cJSON_CreateArray()), *dynamic = cJSON_AddObjectToObject(plan->description, "dynamic");
    cJSON_AddItemToArray(cJSON_AddArrayToObject(plan->description, "modules_in_block_to_quantize"), quantized);
    for (size_t i = 0; i < plan->layer_count; i++)
        cJSON_AddItemToArray(quantized, cJSON_CreateString(bare_name(plan->layers[i].name)));
    for (size_t i = 0; i < plan->float_module_count; i++) {
        cJSON *pattern = module_pattern("-:", plan->float_modules[i]);
        cJSON_AddObjectToObject(dynamic, pattern->valuestring);
        cJSON_Delete(pattern);
    }
}

static bool gptq_describe(export_plan *plan, qerror *err) {
    const linear_layer *first = plan->layers;
    bool is_reordered = false;
    for (const linear_layer *layer = first; layer < first + plan->layer_count; layer++) {
        is_reordered |= layer->encoding.reordered;
        if (layer->encoding.bits != first->encoding.bits)
            return refuse_mixture(plan, layer, first, "transformers takes one width for all layers",
                                  gptq_nearest(first), err);
    }
    /* The first version stores each zero point less one, so it has no room for 0. */
    unsigned facts = facts_of_all(plan);
    for (size_t i = 0; i < plan->layer_count; i++)
        plan->layers[i].facts |= facts & HAS_ZERO_AT_CODE_0;
    describe_grid(plan);
    cJSON_AddStringToObject(plan->description, "checkpoint_format", facts & HAS_ZERO_AT_CODE_0 ? "gptq_v2" : "gptq");
    cJSON_AddBoolToObject(plan->description, "sym", !(facts & HAS_OFFSET));
    cJSON_AddBoolToObject(plan->description, "desc_act", is_reordered);
    cJSON_AddFalseToObject(plan->description, "lm_head");
    if (plan->float_module_count > 1) name_gptq_modules(plan); /* beyond the head */
    return true;
}

static void fill_transposed_scales(const unpacked_layer *layer, const export_part *part, void *out) {
    float *transposed = must_resize(NULL, part->shape.elements, sizeof *transposed);
    transpose_words(layer->scales, layer->rows, layer->groups, transposed);
    dtype_from_floats(part->type, transposed, part->shape.elements, out);
    free(transposed);
}

static void fill_gptq_codes(const unpacked_layer *layer, const export_part *part, void *out) {
    uint32_t *streams = must_resize(NULL, part->shape.elements, sizeof *streams);
    pack_rows(layer->codes, layer->rows, layer->columns, layer->layer->encoding.bits, streams);
    transpose_words(streams, layer->rows, part->shape.sides[0], out);
    free(streams);
}

static void fill_gptq_zeros(const unpacked_layer *layer, const export_part *, void *out) {
    size_t count = layer->rows * layer->groups;
    uint8_t *stored = must_alloc(count, 1), less = !(layer->layer->facts & HAS_ZERO_AT_CODE_0);
    for (size_t i = 0; i < count; i++)
        stored[i] = (uint8_t)(layer->zeros[i] - less);
    pack_columns(stored, layer->rows, layer->groups, layer->layer->encoding.bits, out);
    free(stored);
}

static void fill_gptq_groups(const unpacked_layer *unpacked, const export_part *, void *out) {
    const linear_layer *layer = unpacked->layer;
    const uint32_t *order = matrix_column_order(&layer->tensor->layout, layer->matrix);
    uint32_t *groups = out;
    for (uint32_t column = 0; column < layer->columns; column++)
        groups[order ? order[column] : column] = column / layer->group;
}

/* Turns [rows, columns] fields into [columns, rows / 8] words. */
static void pack_for_awq(const uint8_t *fields, size_t rows, size_t columns, void *out) {
    size_t bands = rows / AWQ_WORD_FIELDS;
    uint32_t *words = must_alloc(bands * columns, sizeof *words);
#pragma omp parallel for
    for (size_t band = 0; band < bands; band++)
        for (size_t i = 0; i < AWQ_WORD_FIELDS; i++) {
            const uint8_t *row = fields + (band * AWQ_WORD_FIELDS + i) * columns;
            uint32_t *band_words = words + band * columns, shift = (uint32_t)awq_field_of(i) * AWQ_BITS;
#pragma omp simd
            for (size_t column = 0; column < columns; column++)
                band_words[column] |= (uint32_t)row[column] << shift;
        }
    transpose_words(words, bands, columns, out);
    free(words);
}

static void fill_awq_codes(const unpacked_layer *layer, const export_part *, void *out) {
    pack_for_awq(layer->codes, layer->rows, layer->columns, out);
}

static void fill_awq_zeros(const unpacked_layer *layer, const export_part *, void *out) {
    pack_for_awq(layer->zeros, layer->rows, layer->groups, out);
}

static void list_group_parts(export_plan *plan, export_item *item, export_fill *fill_zeros) {
    const linear_layer *layer = item->layer;
    size_t words = stream_words(layer->rows, layer->encoding.bits);
    add_part(plan, item, "qzeros", "I32", table_shape(layer_groups(layer), words), fill_zeros);
    add_part(plan, item, "scales", "F16", table_shape(layer_groups(layer), layer->rows), fill_transposed_scales);
}

static void gptq_list_parts(export_plan *plan, export_item *item) {
    const linear_layer *layer = item->layer;
    size_t words = stream_words(layer->columns, layer->encoding.bits);
    add_part(plan, item, "qweight", "I32", table_shape(words, layer->rows), fill_gptq_codes);
    add_part(plan, item, "g_idx", "I32", vector_shape(layer->columns), fill_gptq_groups);
    list_group_parts(plan, item, fill_gptq_zeros);
}

static void awq_list_parts(export_plan *plan, export_item *item) {
    const linear_layer *layer = item->layer;
    add_part(plan, item, "qweight", "I32", table_shape(layer->columns, layer->rows / AWQ_WORD_FIELDS), fill_awq_codes);
    list_group_parts(plan, item, fill_awq_zeros);
}

const export_target gptq_target = {
    .name = "gptq",
    .is_in_config = true,
    .files = {"quantize_config.json"},
    .objection = gptq_objection,
    .nearest = gptq_nearest,
    .describe = gptq_describe,
    .list_parts = gptq_list_parts,
};

const export_target awq_target = {
    .name = "awq",
    .is_in_config = true,
    .objection = awq_objection,
    .nearest = awq_nearest,
    .describe = awq_describe,
    .list_parts = awq_list_parts,
};
