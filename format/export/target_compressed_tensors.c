/* compressed-tensors: integers of any width and float8, in config groups that may differ, with rounded inputs. */
#include "format/export/integer_grids.h"
#include "format/export/module_names.h"
#include "format/export/repack.h"

#include <stdlib.h>
#include <string.h>

static bool is_float8(const linear_layer *layer) {
    return layer->encoding.codes == CODES_MINIFLOAT;
}

static bool is_per_channel(const linear_layer *layer) {
    return !layer->encoding.group || layer->columns % BLOCK_COLUMNS;
}

static bool is_symmetric(const linear_layer *layer) {
    return !(layer->facts & HAS_OFFSET);
}

static const char *objection_to_weights(const linear_layer *layer) {
    if (layer->encoding.reordered) return "it no longer has act-order, which gptq has";
    if (!is_float8(layer)) return objection_to_grid(layer);
    return layer->encoding.bits == 8 ? objection_to_groups(layer) : "its floats have 8 bits";
}

static const char *objection_to_inputs(const linear_layer *layer) {
    input_kind inputs = layer->encoding.inputs;
    if (inputs == INPUTS_INT8_PROMPT || inputs == INPUTS_INT8_OUTLIERS) return "it rounds all inputs or none";
    if (inputs != INPUTS_FLOAT && is_float8(layer) != (inputs == INPUTS_FLOAT8))
        return "it rounds inputs to the weights' kind of number";
    return NULL;
}

static const char *objection_to_expert(const linear_layer *layer) {
    if (is_float8(layer))
        return is_per_channel(layer) ? NULL : "transformers takes float8 experts with one scale a row";
    if (!is_symmetric(layer)) return "transformers takes no experts with zero points";
    return layer->encoding.inputs == INPUTS_FLOAT ? NULL : "transformers takes no experts that round inputs to int8";
}

static const char *objection(const linear_layer *layer) {
    const char *reason = objection_to_weights(layer);
    if (!reason) reason = objection_to_inputs(layer);
    return !reason && layer->is_expert ? objection_to_expert(layer) : reason;
}

static short_text nearest(const linear_layer *layer) {
    encoding stored = layer->encoding;
    bool is_centered = stored.codes == CODES_UNIFORM && is_symmetric(layer), rounds = stored.inputs != INPUTS_FLOAT;
    if (is_float8(layer)) return rounds ? (short_text){"float8dq-row"} : (short_text){"float8wo"};
    if (layer->is_expert || (is_centered && !rounds)) return grid_scheme(layer, "intx-", stored.bits, "");
    if (!rounds) return zero_point_scheme(layer, stored.bits);
    if (stored.bits == 8 && is_centered && is_per_channel(layer)) return (short_text){"int8dq"};
    return grid_scheme(layer, "intxdq-", stored.bits, is_centered ? "" : "-asym");
}

/* The compressor that the library would choose, but that int8 with groups or zero points is packed, as vLLM needs. */
static const char *format_of(const linear_layer *layer) {
    bool rounds = layer->encoding.inputs != INPUTS_FLOAT;
    if (is_float8(layer)) return rounds ? "float-quantized" : "naive-quantized";
    bool is_w8a8 = rounds && layer->encoding.bits == 8 && is_per_channel(layer) && is_symmetric(layer);
    return is_w8a8 ? "int-quantized" : "pack-quantized";
}

/* Such layers share a config group. */
static bool are_alike(const linear_layer *a, const linear_layer *b) {
    return encoding_equals(a->encoding, b->encoding) && is_per_channel(a) == is_per_channel(b) &&
           is_symmetric(a) == is_symmetric(b);
}

static void add_arguments(cJSON *group, const char *key, const linear_layer *kind, uint32_t bits, bool symmetric,
                          const char *strategy) {
    cJSON *arguments = cJSON_AddObjectToObject(group, key);
    cJSON_AddNumberToObject(arguments, "num_bits", bits);
    cJSON_AddStringToObject(arguments, "type", is_float8(kind) ? "float" : "int");
    cJSON_AddBoolToObject(arguments, "symmetric", symmetric);
    cJSON_AddStringToObject(arguments, "strategy", strategy);
    if (strcmp(strategy, "group") == 0) cJSON_AddNumberToObject(arguments, "group_size", kind->group);
    cJSON_AddBoolToObject(arguments, "dynamic", strcmp(strategy, "token") == 0);
}

/* Gives the layers that are like `kind` one group size, and marks them as done. The first config group takes every
 * linear module that no other names, but vLLM's head is of another class. */
static cJSON *gather_targets(export_plan *plan, const linear_layer *kind, bool is_first, bool *is_done) {
    uint32_t group = WIDEST_KERNEL_GROUP;
    for (size_t i = 0; i < plan->layer_count; i++)
        if (are_alike(&plan->layers[i], kind)) group = common_divisor(group, plan->layers[i].group);
    cJSON *targets = must(cJSON_CreateArray());
    if (is_first) cJSON_AddItemToArray(targets, cJSON_CreateString("Linear"));
    for (size_t i = 0; i < plan->layer_count; i++) {
        linear_layer *layer = &plan->layers[i];
        if (!are_alike(layer, kind)) continue;
        is_done[i] = true;
        if (!is_per_channel(layer)) layer->group = group;
        if (!is_first || layer->is_head) cJSON_AddItemToArray(targets, module_pattern("re:", bare_name(layer->name)));
    }
    return targets;
}

static void add_config_group(export_plan *plan, cJSON *groups, const linear_layer *kind, bool *is_done) {
    int number = cJSON_GetArraySize(groups);
    input_kind inputs = kind->encoding.inputs;
    cJSON *group = cJSON_AddObjectToObject(groups, arena_format(&plan->memory, "group_%d", number));
    cJSON_AddItemToObject(group, "targets", gather_targets(plan, kind, number == 0, is_done));
    cJSON_AddStringToObject(group, "format", format_of(kind));
    add_arguments(group, "weights", kind, kind->encoding.bits, is_symmetric(kind),
                  is_per_channel(kind) ? "channel" : "group");
    if (inputs != INPUTS_FLOAT)
        add_arguments(group, "input_activations", kind, 8, inputs != INPUTS_INT8_ASYMMETRIC, "token");
}

static bool describe(export_plan *plan, qerror *err) {
    /* transformers decodes all experts as the first config group says. */
    const linear_layer *first = plan->layers;
    bool is_one_format = true;
    for (const linear_layer *layer = first; layer < plan->layers + plan->layer_count; layer++) {
        is_one_format &= strcmp(format_of(layer), format_of(plan->layers)) == 0;
        if (layer->is_expert && !first->is_expert) first = layer;
        if (layer->is_expert && !are_alike(layer, first))
            return refuse_mixture(plan, layer, first, "its loaders take one group size for all experts",
                                  nearest(is_per_channel(layer) ? layer : first), err);
    }
    if (plan->float_expert)
        return refuse_tensor(plan, plan->float_expert, "transformers takes all experts for quantized", "int8wo", err);
    cJSON *config = plan->description;
    cJSON_AddStringToObject(config, "quant_method", "compressed-tensors");
    cJSON_AddStringToObject(config, "format", is_one_format ? format_of(first) : "mixed-precision");
    cJSON_AddStringToObject(config, "quantization_status", "compressed");
    cJSON *groups = cJSON_AddObjectToObject(config, "config_groups"),
          *ignore = cJSON_AddArrayToObject(config, "ignore");
    bool *is_done = arena_alloc(&plan->memory, plan->layer_count, sizeof *is_done);
    add_config_group(plan, groups, first, is_done);
    for (size_t i = 0; i < plan->layer_count; i++)
        if (!is_done[i]) add_config_group(plan, groups, &plan->layers[i], is_done);
    for (size_t i = 0; i < plan->float_module_count; i++)
        cJSON_AddItemToArray(ignore, module_pattern("re:", plan->float_modules[i]));
    return true;
}

static void fill_packed(const unpacked_layer *layer, const export_part *, void *out) {
    pack_rows(layer->codes, layer->rows, layer->columns, layer->layer->encoding.bits, out);
}

/* The streams run down the rows. */
static void fill_zero_points(const unpacked_layer *layer, const export_part *part, void *out) {
    uint32_t *streams = must_alloc(part->shape.elements, sizeof *streams);
    pack_columns(layer->zeros, layer->rows, layer->groups, layer->layer->encoding.bits, streams);
    transpose_words(streams, layer->groups, part->shape.sides[0], out);
    free(streams);
}

/* transformers casts other scales to the model's type, but decodes experts in that of their scales. */
static const char *scale_type(const linear_layer *layer) {
    if (layer->is_expert) return "F32";
    if (!(layer->facts & HAS_SCALE_BEYOND_BF16)) return "BF16";
    return layer->facts & (HAS_SCALE_BEYOND_F16 | HAS_SCALE_BELOW_F16) ? "F32" : "F16";
}

static void list_packed_parts(export_plan *plan, export_item *item) {
    const linear_layer *layer = item->layer;
    uint32_t bits = layer->encoding.bits;
    int64_t *sides = arena_alloc(&plan->memory, 2, sizeof *sides);
    sides[0] = layer->rows;
    sides[1] = layer->columns;
    add_part(plan, item, "weight_packed", "I32", table_shape(layer->rows, stream_words(layer->columns, bits)),
             fill_packed);
    add_constant(plan, item, "weight_shape", "I64", vector_shape(2), sides);
    if (!is_symmetric(layer))
        add_part(plan, item, "weight_zero_point", "I32",
                 table_shape(stream_words(layer->rows, bits), layer_groups(layer)), fill_zero_points);
}

static void list_parts(export_plan *plan, export_item *item) {
    const linear_layer *layer = item->layer;
    tensor_shape shape = table_shape(layer->rows, layer->columns);
    if (is_float8(layer))
        add_part(plan, item, "weight", "F8_E4M3", shape, fill_codes);
    else if (strcmp(format_of(layer), "int-quantized") == 0)
        add_part(plan, item, "weight", "I8", shape, fill_signed_bytes);
    else
        list_packed_parts(plan, item);
    add_part(plan, item, "weight_scale", scale_type(layer), table_shape(layer->rows, layer_groups(layer)), fill_scales);
}

const export_target compressed_tensors_target = {
    .name = "compressed-tensors",
    .takes_head = true,
    .takes_experts = true,
    .is_fused_by_vllm = true,
    .is_in_config = true,
    .objection = objection,
    .nearest = nearest,
    .describe = describe,
    .list_parts = list_parts,
};
