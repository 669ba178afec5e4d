#include "common/memory.h"
#include "format/decoder_fields.h"
#include "format/decoder_section.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    const qfile *file;
    const qtensor *tensors;
    size_t used_tensors;
    decoder_shape *shape;
    qerror *err;
} reader;

#define KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* A property from a later release changes the arithmetic, so it cannot be skipped. `others` were read elsewhere. */
static bool check_keys(const reader *in, const cJSON *object, const char *const *keys, size_t others) {
    for (; *keys; keys++)
        others += cJSON_GetObjectItemCaseSensitive(object, *keys) != NULL;
    return (cJSON_IsObject(object) && (size_t)cJSON_GetArraySize(object) == others) ||
           fail(in->err, "expected an object with only the fields that this release knows; upgrade qpack");
}

/* 0 for what is no list. */
static uint32_t list_size(const cJSON *list) {
    return cJSON_IsArray(list) ? (uint32_t)cJSON_GetArraySize(list) : 0;
}

static bool read_float(const cJSON *object, const char *key, double max, float *value, qerror *err) {
    double number = 0;
    bool ok = json_member(object, key) ? json_get_number(object, key, 0, max, &number, err)
                                       : fail(err, "\"%s\" is missing", key);
    *value = (float)number;
    return ok;
}

static bool read_field(const reader *in, const cJSON *section, const shape_field *field) {
    void *value = (char *)in->shape + field->offset;
    if (field->kind == FIELD_COUNT) return json_need_u32(section, field->key, field->min, field->max, value, in->err);
    if (field->kind == FIELD_NUMBER) return read_float(section, field->key, field->max, value, in->err);
    return json_member(section, field->key) ? json_get_bool(section, field->key, value, in->err)
                                            : fail(in->err, "\"%s\" is missing", field->key);
}

static bool read_rope(const reader *in, const cJSON *object, rope_table *rope) {
    const cJSON *frequencies = json_member(object, "frequencies"), *frequency;
    uint32_t pairs = list_size(frequencies), i = 0;
    if (!pairs || pairs > in->shape->head_size / 2 || (in->shape->rope_pairs && pairs != in->shape->rope_pairs))
        return fail(in->err, "\"frequencies\" must be lists of one length, at most half a head's size");
    in->shape->rope_pairs = pairs;
    cJSON_ArrayForEach(frequency, frequencies) {
        if (!cJSON_IsNumber(frequency) || !(frequency->valuedouble >= 0 && frequency->valuedouble <= 1e6))
            return fail(in->err, "\"frequencies\" must hold numbers from 0 to 1e6");
        rope->frequencies[i++] = (float)frequency->valuedouble;
    }
    return check_keys(in, object, KEYS("gain", "frequencies"), 0) &&
           read_float(object, "gain", 1e6, &rope->gain, in->err);
}

static bool read_shape(const reader *in, const cJSON *section) {
    decoder_shape *shape = in->shape;
    for (size_t i = 0; i < COUNT_OF(shape_fields); i++)
        if (!read_field(in, section, &shape_fields[i])) return false;
    int norm, function;
    if (!json_need_choice(section, "norm", norm_names, NORM_KINDS, &norm, in->err) ||
        !json_need_choice(section, "activation", activation_names, ACTIVATION_KINDS, &function, in->err))
        return false;
    shape->norm = (norm_kind)norm;
    shape->activation = (activation)function;
    if (shape->heads % shape->kv_heads) return fail(in->err, "\"kv_heads\" must divide \"heads\"");

    const cJSON *ropes = json_member(section, "ropes"), *rope;
    if (!cJSON_IsArray(ropes) || list_size(ropes) > MAX_ROPES || (shape->short_context && list_size(ropes) < 2))
        return fail(in->err, "\"ropes\" must list at most %d tables, and two with a \"short_context\"", MAX_ROPES);
    cJSON_ArrayForEach(rope, ropes) {
        if (!read_rope(in, rope, &shape->ropes[shape->rope_count++])) return false;
    }
    return true;
}

/* Leaves *tensor NULL if the member is absent. */
static bool read_tensor(reader *in, const cJSON *object, const char *key, const qtensor **tensor) {
    const char *name = NULL;
    if (!json_get_text(object, key, &name, in->err)) return false;
    *tensor = name ? qfile_find_tensor(in->file, name) : NULL;
    if (*tensor) in->used_tensors = MAX_OF(in->used_tensors, (size_t)(*tensor - in->tensors) + 1);
    return !name || *tensor || fail(in->err, "there is no tensor %s", name);
}

static bool check_vector(const qtensor *tensor, uint32_t length, qerror *err) {
    return !tensor || (!tensor->is_matrix && tensor->type->is_float && tensor->shape.elements == length) ||
           fail(err, "%s must be a plain vector of %" PRIu32 " floats", tensor->name, length);
}

static bool check_matrix(const qtensor *tensor, uint32_t min_rows, uint32_t columns, bool may_be_scaled, qerror *err) {
    if (!tensor) return fail(err, "a matrix is not named");
    if (!tensor->is_matrix || tensor->layout.rows < min_rows || tensor->layout.columns != columns)
        return fail(err, "%s must be a matrix of %" PRIu32 " columns and at least %" PRIu32 " rows", tensor->name,
                    columns, min_rows);
    return may_be_scaled || !tensor->layout.encoding.column_scales ||
           fail(err, "%s has column scales, which only the one matrix of a stage without a norm may have",
                tensor->name);
}

static bool check_table(const qtensor *table, uint32_t rows, uint32_t columns, qerror *err) {
    return check_matrix(table, rows, columns, false, err) &&
           (!table->layout.encoding.reordered || fail(err, "%s is an embedding, and cannot be reordered", table->name));
}

static bool read_module(reader *in, const cJSON *object, decoder_module *out) {
    if (!check_keys(in, object, KEYS("weight", "bias", "slice"), 0) ||
        !read_tensor(in, object, "weight", &out->weight) || !read_tensor(in, object, "bias", &out->bias))
        return false;
    return out->weight ? json_get_u32(object, "slice", 0, MAX_OF(out->weight->slices, 1) - 1, &out->slice, in->err)
                       : fail(in->err, "a module has no \"weight\"");
}

/* It may be absent. */
static bool read_norm(reader *in, const cJSON *holder, const char *key, uint32_t length, decoder_module *norm) {
    const cJSON *object = json_member(holder, key);
    return !object || (read_module(in, object, norm) && check_vector(norm->weight, length, in->err) &&
                       check_vector(norm->bias, length, in->err));
}

static uint32_t stack_rows(const linear_stack *stack) {
    uint32_t rows = 0;
    for (uint32_t i = 0; i < stack->count; i++)
        rows += stack->parts[i].weight->layout.rows;
    return rows;
}

static bool read_stack(reader *in, const cJSON *parts, uint32_t columns, bool is_normed, linear_stack *stack) {
    uint32_t count = list_size(parts);
    if (!cJSON_IsArray(parts) || count > MAX_LINEAR_PARTS)
        return fail(in->err, "expected a list of at most %d linear layers", MAX_LINEAR_PARTS);
    const cJSON *part;
    cJSON_ArrayForEach(part, parts) {
        decoder_module *linear = &stack->parts[stack->count++];
        if (!read_module(in, part, linear) ||
            !check_matrix(linear->weight, 1, columns, !is_normed && count == 1, in->err) ||
            !check_vector(linear->bias, linear->weight->layout.rows, in->err))
            return false;
        if (!encodings_prepare_alike(linear->weight->layout.encoding, stack->parts->weight->layout.encoding))
            return fail(in->err, "%s and %s read one input, so they must rotate, reorder and round it alike",
                        stack->parts->weight->name, linear->weight->name);
    }
    return true;
}

static bool check_rows(const reader *in, const linear_stack *stack, uint32_t rows) {
    return stack_rows(stack) == rows ||
           fail(in->err, "expected %" PRIu32 " rows in all, found %" PRIu32, rows, stack_rows(stack));
}

enum { ANY_ROWS = UINT32_MAX >> 1 };

typedef struct {
    const char *key;
    uint32_t columns, rows;
    bool is_added; /* to the token's state */
} stage_form;

static bool read_stage(reader *in, const cJSON *holder, stage_form form, decoder_stage *stage) {
    const cJSON *object = json_member(holder, form.key);
    uint32_t width = in->shape->width;
    return (check_keys(in, object,
                       form.is_added ? KEYS("norm", "linear", "output_norm", "sum_norm") : KEYS("norm", "linear"), 0) &&
            read_norm(in, object, "norm", form.columns, &stage->norm) &&
            read_stack(in, json_member(object, "linear"), form.columns, stage->norm.weight, &stage->linear) &&
            (form.rows == ANY_ROWS || check_rows(in, &stage->linear, form.rows)) &&
            read_norm(in, object, "output_norm", width, &stage->output_norm) &&
            read_norm(in, object, "sum_norm", width, &stage->sum_norm)) ||
           fail_in(in->err, "%s", form.key);
}

/* The width between an MLP's two halves. */
static bool measure_mlp(const reader *in, const linear_stack *first, uint32_t *width) {
    bool is_gated = in->shape->gated_mlp;
    *width = stack_rows(first) / (is_gated ? 2 : 1);
    if (!*width || *width > MAX_WIDTH) return fail(in->err, "an MLP must be 1 to %d wide", MAX_WIDTH);
    in->shape->mlp_width = MAX_OF(in->shape->mlp_width, *width);
    return !is_gated ||
           (first->count == 2 && first->parts[0].weight->layout.rows == first->parts[1].weight->layout.rows) ||
           fail(in->err, "a gated MLP needs a gate and an up matrix of one size");
}

static bool read_unbiased(reader *in, const cJSON *parts, uint32_t columns, bool is_normed, linear_stack *stack) {
    if (!read_stack(in, parts, columns, is_normed, stack)) return false;
    for (uint32_t i = 0; i < stack->count; i++)
        if (stack->parts[i].bias) return fail(in->err, "routers and experts have no bias");
    return true;
}

static bool read_expert(reader *in, const cJSON *object, expert *out) {
    uint32_t width = in->shape->width, inner;
    return check_keys(in, object, KEYS("in", "out"), 0) &&
           read_unbiased(in, json_member(object, "in"), width, true, &out->in) && measure_mlp(in, &out->in, &inner) &&
           read_unbiased(in, json_member(object, "out"), inner, false, &out->out) && check_rows(in, &out->out, width);
}

static bool read_mixture(reader *in, const cJSON *object, expert_mixture *mixture) {
    const cJSON *experts = json_member(object, "experts"), *entry;
    uint32_t count = list_size(experts);
    if (count < 1 || count > MAX_EXPERTS) return fail(in->err, "\"experts\" must list 1 to %d", MAX_EXPERTS);
    if (!check_keys(in, object, KEYS("chosen", "renormalizes", "router", "experts"), 0) ||
        !json_need_u32(object, "chosen", 1, MIN_OF(count, MAX_CHOSEN_EXPERTS), &mixture->chosen, in->err) ||
        !json_get_bool(object, "renormalizes", &mixture->renormalizes, in->err) ||
        !read_unbiased(in, json_member(object, "router"), in->shape->width, true, &mixture->router) ||
        !check_rows(in, &mixture->router, count))
        return false;
    in->shape->experts = MAX_OF(in->shape->experts, count);
    in->shape->chosen = MAX_OF(in->shape->chosen, mixture->chosen);
    mixture->experts = must_alloc(count, sizeof *mixture->experts);
    cJSON_ArrayForEach(entry, experts) {
        if (!read_expert(in, entry, &mixture->experts[mixture->count]))
            return fail_in(in->err, "expert %" PRIu32, mixture->count);
        mixture->count++;
    }
    return true;
}

static bool read_attention(reader *in, const cJSON *object, decoder_layer *layer) {
    const decoder_shape *shape = in->shape;
    decoder_attention *attention = &layer->attention;
    const stage_form qkv = {stage_names[STAGE_QKV], shape->width, decoder_qkv_width(shape), false};
    const stage_form out = {stage_names[STAGE_ATTENTION_OUT], shape->heads * shape->head_size, shape->width, true};
    attention->rope = NO_ROPE;
    if (!shape->rope_count && json_member(object, "rope")) return fail(in->err, "\"rope\" names no table");
    return json_get_u32(object, "window", 1, MAX_CONTEXT, &attention->window, in->err) &&
           json_get_u32(object, "rope", 0, shape->rope_count - 1, &attention->rope, in->err) &&
           read_norm(in, object, "query_norm", shape->head_size, &attention->query_norm) &&
           read_norm(in, object, "key_norm", shape->head_size, &attention->key_norm) &&
           read_stage(in, object, qkv, &layer->stages[STAGE_QKV]) &&
           read_stage(in, object, out, &layer->stages[STAGE_ATTENTION_OUT]);
}

static bool read_mlp(reader *in, const cJSON *object, decoder_layer *layer) {
    const cJSON *mixture = json_member(object, "mixture");
    decoder_stage *first = &layer->stages[STAGE_MLP_IN], *second = &layer->stages[STAGE_MLP_OUT];
    uint32_t width = in->shape->width, inner = 0;
    if (!read_stage(in, object, (stage_form){stage_names[STAGE_MLP_IN], width, ANY_ROWS, false}, first) ||
        ((first->linear.count || !mixture) && !measure_mlp(in, &first->linear, &inner)) ||
        !read_stage(in, object, (stage_form){stage_names[STAGE_MLP_OUT], inner, inner ? width : 0, true}, second))
        return false;
    if (mixture && second->output_norm.weight) return fail(in->err, "a mixture takes no \"output_norm\"");
    return !mixture || read_mixture(in, mixture, &layer->mixture);
}

static bool read_layers(reader *in, const cJSON *layers, decoder *model) {
    uint32_t count = list_size(layers);
    if (count < 1 || count > MAX_LAYERS) return fail(in->err, "\"layers\" must list 1 to %d layers", MAX_LAYERS);
    model->layers = must_alloc(count, sizeof *model->layers);
    const cJSON *object;
    cJSON_ArrayForEach(object, layers) {
        decoder_layer *layer = &model->layers[in->shape->layers++];
        if (!read_attention(in, object, layer) || !read_mlp(in, object, layer) ||
            !check_keys(in, object, KEYS("window", "rope", "query_norm", "key_norm", "mixture"), LAYER_STAGES))
            return fail_in(in->err, "layer %" PRIu32, in->shape->layers - 1);
    }
    return true;
}

/* It may be absent where the two widths are equal. */
static bool read_projection(reader *in, const cJSON *section, stage_form form, decoder_stage *stage) {
    return (form.columns == form.rows && !json_member(section, form.key)) || read_stage(in, section, form, stage);
}

static bool read_ends(reader *in, const cJSON *section, decoder *model) {
    const decoder_shape *shape = in->shape;
    uint32_t outer = shape->embedding_width, positions = shape->first_position_row + shape->context;
    return read_tensor(in, section, "token_embedding", &model->token_embedding) &&
           check_table(model->token_embedding, shape->vocabulary, outer, in->err) &&
           read_tensor(in, section, "position_embedding", &model->position_embedding) &&
           (!model->position_embedding || check_table(model->position_embedding, positions, shape->width, in->err)) &&
           read_projection(in, section, (stage_form){"embedding_projection", outer, shape->width, false},
                           &model->embedding_projection) &&
           read_projection(in, section, (stage_form){"head_projection", shape->width, outer, false},
                           &model->head_projection) &&
           read_stage(in, section, (stage_form){"head", outer, shape->vocabulary, false}, &model->head);
}

bool decoder_from_json(decoder *model, const cJSON *section, const qfile *file, size_t *used_tensors, qerror *err) {
    *model = (decoder){0};
    size_t count;
    reader in = {file, qfile_tensors(file, &count), 0, &model->shape, err};
    bool ok = read_shape(&in, section) &&
              check_keys(&in, section,
                         KEYS("norm", "activation", "ropes", "token_embedding", "position_embedding",
                              "embedding_projection", "layers", "head_projection", "head"),
                         COUNT_OF(shape_fields)) &&
              read_ends(&in, section, model) && read_layers(&in, json_member(section, "layers"), model);
    *used_tensors = in.used_tensors;
    return ok;
}
