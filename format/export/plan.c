#include "format/export/plan.h"

#include "format/export/module_names.h"
#include "format/export/roles.h"

#include <assert.h>
#include <string.h>

#define WEIGHT ".weight"
#define EXPERTS ".experts"

static export_part *next_part(export_plan *plan, export_item *item, const char *suffix, const char *type,
                              tensor_shape shape) {
    assert(item->part_count < MAX_PARTS);
    export_part *part = &item->parts[item->part_count++];
    *part = (export_part){.name = arena_format(&plan->memory, "%s.%s", item->layer->name, suffix),
                          .type = dtype_named(type),
                          .shape = shape};
    return part;
}

void add_part(export_plan *plan, export_item *item, const char *suffix, const char *type, tensor_shape shape,
              export_fill *fill) {
    next_part(plan, item, suffix, type, shape)->fill = fill;
}

void add_constant(export_plan *plan, export_item *item, const char *suffix, const char *type, tensor_shape shape,
                  const void *bytes) {
    next_part(plan, item, suffix, type, shape)->bytes = bytes;
}

static bool is_quantized(const qtensor *tensor) {
    return tensor->is_matrix && !encoding_is_float(tensor->layout.encoding);
}

/* The narrowest type that rounds nothing, unless the export is all in float32. */
static const dtype *type_of_values(const export_plan *plan, const qtensor *tensor) {
    const dtype *widest = dtype_of_codes(CODES_F32);
    bool widens = !plan->target || plan->target->is_float32;
    if (!tensor->is_matrix) return widens && tensor->type->is_float ? widest : tensor->type;
    encoding stored = tensor->layout.encoding;
    return widens || is_quantized(tensor) || stored.column_scales ? widest : dtype_of_codes(stored.codes);
}

static void list_parts(export_plan *plan, export_item *item) {
    const qtensor *tensor = item->tensor;
    item->parts = arena_alloc(&plan->memory, item->layer ? MAX_PARTS : 1, sizeof *item->parts);
    if (item->layer)
        plan->target->list_parts(plan, item);
    else
        item->parts[item->part_count++] =
            (export_part){.name = tensor->name, .type = type_of_values(plan, tensor), .shape = tensor->shape};
}

bool refuse_tensor(const export_plan *plan, const qtensor *tensor, const char *reason, const char *scheme,
                   qerror *err) {
    return fail(err, "%s: %s cannot hold %s (%s), as %s; %s%s", qfile_path(plan->file), plan->target->name,
                tensor->name, tensor->scheme, reason,
                *scheme ? "the nearest scheme that it can hold is "
                        : "keep such layers in floats with a rule, or export to another format",
                scheme);
}

bool refuse_mixture(const export_plan *plan, const linear_layer *layer, const linear_layer *other, const char *reason,
                    short_text scheme_for_both, qerror *err) {
    return fail(err, "%s: %s cannot hold %s (%s) beside %s (%s), as %s; the nearest scheme for both is %s",
                qfile_path(plan->file), plan->target->name, layer->tensor->name, layer->tensor->scheme,
                other->tensor->name, other->tensor->scheme, reason, scheme_for_both.text);
}

/* Why no scheme would do, or NULL. */
static const char *objection_to_module(const export_target *target, const qtensor *tensor, export_role role) {
    if (role == EXPORT_EXPERT && !target->takes_experts)
        return "transformers takes quantized experts from compressed-tensors alone";
    if (tensor->shape.rank != 2 || !text_ends_with(tensor->name, WEIGHT))
        return "it quantizes single linear layers, and not a tensor of several experts";
    if (tensor->transposed && !target->takes_transposed)
        return "transformers takes a quantized Conv1D from bitsandbytes alone";
    return NULL;
}

static const char *objection_to_encoding(const export_target *target, const linear_layer *layer) {
    if (layer->encoding.rotated) return "it has no rotation";
    if (layer->encoding.column_scales) return "it has no column scales";
    return target->objection(layer);
}

static const char *module_name(export_plan *plan, const char *name) {
    size_t length = strlen(name) - (text_ends_with(name, WEIGHT) ? strlen(WEIGHT) : 0);
    return arena_format(&plan->memory, "%.*s", (int)length, name);
}

/* Fills the next of the plan's layers, without counting it yet. */
static linear_layer *open_layer(export_plan *plan, const qtensor *tensor, export_role role, qerror *err) {
    linear_layer *layer = &plan->layers[plan->layer_count];
    if (!linear_layer_open(layer, plan->file, tensor, err)) return NULL;
    layer->name = module_name(plan, tensor->name);
    layer->is_expert = role == EXPORT_EXPERT;
    layer->is_head = role == EXPORT_HEAD;
    return layer;
}

static bool take_layer(export_plan *plan, export_item *item, export_role role, qerror *err) {
    const char *reason = objection_to_module(plan->target, item->tensor, role);
    if (reason) return refuse_tensor(plan, item->tensor, reason, "", err);
    item->layer = open_layer(plan, item->tensor, role, err);
    if (!item->layer) return false;
    plan->layer_count++;
    reason = objection_to_encoding(plan->target, item->layer);
    return !reason || refuse_tensor(plan, item->tensor, reason, plan->target->nearest(item->layer).text, err);
}

/* A head stays quantized only if it is like one of the layers, so that it needs no kernel of its own. */
static bool offer_head(export_plan *plan, export_item *item, qerror *err) {
    bool has_like = false;
    for (size_t i = 0; i < plan->layer_count; i++)
        has_like |= encoding_equals(plan->layers[i].encoding, item->tensor->layout.encoding);
    if (!has_like || objection_to_module(plan->target, item->tensor, EXPORT_HEAD)) return true;
    linear_layer *head = open_layer(plan, item->tensor, EXPORT_HEAD, err);
    if (!head || objection_to_encoding(plan->target, head)) return head;
    item->layer = head;
    plan->layer_count++;
    return true;
}

static bool take_layers(export_plan *plan, const tensor_use *uses, qerror *err) {
    buffer architecture = {0};
    bool ok = qfile_read_architecture(plan->file, &architecture, err);
    /* Baichuan 2's head is no linear module. */
    bool takes_head = ok && plan->target->takes_head && strcmp(architecture.data, "baichuan") != 0;
    buffer_free(&architecture);
    for (size_t i = 0; ok && i < plan->item_count; i++) {
        if (!is_quantized(plan->items[i].tensor)) continue;
        if (uses[i].role == EXPORT_LINEAR || uses[i].role == EXPORT_EXPERT)
            ok = take_layer(plan, &plan->items[i], uses[i].role, err);
        else if (uses[i].role == EXPORT_HEAD && takes_head)
            ok = offer_head(plan, &plan->items[i], err);
    }
    return ok && (plan->layer_count ||
                  fail(err, "%s: no linear layer is quantized; export it --as float", qfile_path(plan->file)));
}

/* Loaders hold all the experts of a layer in one tensor. */
static bool check_experts_agree(const export_plan *plan, const tensor_use *uses, qerror *err) {
    const linear_layer *first = NULL;
    for (size_t i = 0; !first && i < plan->layer_count; i++)
        if (plan->layers[i].is_expert) first = &plan->layers[i];
    for (size_t i = 0; first && i < plan->item_count; i++) {
        const qtensor *tensor = plan->items[i].tensor;
        if (uses[i].role == EXPORT_EXPERT && !encoding_equals(tensor->layout.encoding, first->encoding))
            return refuse_tensor(plan, tensor, "its loaders take one scheme for all experts",
                                 plan->target->nearest(first).text, err);
    }
    return true;
}

/* A layer's experts go by the module that holds them, and so does each part outside the decoder. */
static const char *float_module_of(export_plan *plan, const qtensor *tensor, export_role role) {
    const char *name = bare_name(module_name(plan, tensor->name)), *experts = strstr(name, EXPERTS);
    size_t length = role == EXPORT_OUTSIDE ? strcspn(name, ".") : strlen(name);
    if (role == EXPORT_EXPERT && experts) length = (size_t)(experts - name) + strlen(EXPERTS);
    return arena_format(&plan->memory, "%.*s", (int)length, name);
}

static void add_float_module(export_plan *plan, const char *name) {
    bool is_repeat = plan->float_module_count && strcmp(plan->float_modules[plan->float_module_count - 1], name) == 0;
    if (*name && !is_repeat) plan->float_modules[plan->float_module_count++] = name;
}

static void list_float_modules(export_plan *plan, const tensor_use *uses) {
    plan->float_modules = arena_alloc(&plan->memory, plan->item_count + 1, sizeof *plan->float_modules);
    bool has_own_head = false;
    for (size_t i = 0; i < plan->item_count; i++) {
        const export_item *item = &plan->items[i];
        if (!item->layer && uses[i].role == EXPORT_EXPERT && item->tensor->shape.rank == 2)
            plan->float_expert = item->tensor;
        has_own_head |= uses[i].role == EXPORT_HEAD;
        if (!item->layer && uses[i].role != EXPORT_VALUES)
            add_float_module(plan, float_module_of(plan, item->tensor, uses[i].role));
    }
    if (!has_own_head) add_float_module(plan, "lm_head");
}

static void note_decoded_tensors(export_plan *plan) {
    const char *first = NULL;
    size_t count = 0;
    for (const export_item *item = plan->items; item < plan->items + plan->item_count; item++)
        if (!item->layer && is_quantized(item->tensor) && !count++) first = item->tensor->name;
    if (count == 1) buffer_printf(&plan->notes, "%s is decoded to float32\n", first);
    if (count > 1) buffer_printf(&plan->notes, "%s and %zu more are decoded to float32\n", first, count - 1);
}

static void note_mixed_stack(export_plan *plan, const tensor_use *uses) {
    for (size_t i = 0; i < plan->item_count; i++) {
        const qtensor *tensor = plan->items[i].tensor, *first = uses[i].first_of_stack;
        if (!first || encoding_equals(tensor->layout.encoding, first->layout.encoding)) continue;
        buffer_printf(&plan->notes, "vLLM will not load this, as it fuses %s (%s) with %s (%s); transformers will\n",
                      first->name, first->scheme, tensor->name, tensor->scheme);
        return;
    }
}

static bool check_config(const qfile *file, qerror *err) {
    static const char section[] = SECTION_FILE_PREFIX "config.json";
    if (!qfile_has_section(file, section))
        return fail(err, "%s: the source had no config.json, which loaders need; export it --as float",
                    qfile_path(file));
    cJSON *config = qfile_read_json(file, section, err);
    bool ok = config && (cJSON_IsObject(config) || fail(err, "%s: its config.json is no object", qfile_path(file)));
    cJSON_Delete(config);
    return ok;
}

static bool plan_for_target(export_plan *plan, qerror *err) {
    tensor_use *uses = arena_alloc(&plan->memory, plan->item_count, sizeof *uses);
    plan->layers = arena_alloc(&plan->memory, plan->item_count, sizeof *plan->layers);
    if (!export_find_roles(plan->file, uses, err) || !check_config(plan->file, err) || !take_layers(plan, uses, err) ||
        !check_experts_agree(plan, uses, err))
        return false;
    list_float_modules(plan, uses);
    note_decoded_tensors(plan);
    if (plan->target->is_fused_by_vllm) note_mixed_stack(plan, uses);
    plan->description = must(cJSON_CreateObject());
    return plan->target->describe(plan, err);
}

bool export_plan_make(export_plan *plan, const qfile *file, const export_target *target, qerror *err) {
    *plan = (export_plan){.file = file, .target = target};
    const qtensor *tensors = qfile_tensors(file, &plan->item_count);
    plan->items = arena_alloc(&plan->memory, plan->item_count, sizeof *plan->items);
    for (size_t i = 0; i < plan->item_count; i++)
        plan->items[i].tensor = &tensors[i];
    if (target && !plan_for_target(plan, err)) return false;
    for (size_t i = 0; i < plan->item_count; i++)
        list_parts(plan, &plan->items[i]);
    return true;
}

void export_plan_free(export_plan *plan) {
    cJSON_Delete(plan->description);
    buffer_free(&plan->notes);
    arena_free(&plan->memory);
}
