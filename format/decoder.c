#include "format/decoder.h"

#include "common/memory.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *const norm_names[NORM_KINDS] = {[NORM_RMS] = "rms", [NORM_LAYER] = "layer"};

static const char *const activation_names[ACTIVATION_KINDS] = {
    [ACTIVATION_SILU] = "silu",
    [ACTIVATION_GELU_TANH] = "gelu_tanh",
    [ACTIVATION_GELU] = "gelu",
    [ACTIVATION_RELU] = "relu",
};

static const char *const stage_names[LAYER_STAGES] = {
    [STAGE_QKV] = "qkv",
    [STAGE_ATTENTION_OUT] = "attention_out",
    [STAGE_MLP_IN] = "mlp_in",
    [STAGE_MLP_OUT] = "mlp_out",
};

static const struct {
    const char *key;
    size_t offset;
    uint32_t max;
} counts[] = {
    {"width", offsetof(decoder_shape, width), MAX_WIDTH},
    {"mlp_width", offsetof(decoder_shape, mlp_width), MAX_WIDTH},
    {"vocabulary", offsetof(decoder_shape, vocabulary), MAX_MATRIX_SIDE},
    {"heads", offsetof(decoder_shape, heads), MAX_HEADS},
    {"kv_heads", offsetof(decoder_shape, kv_heads), MAX_HEADS},
    {"head_size", offsetof(decoder_shape, head_size), MAX_HEAD_SIZE},
    {"context", offsetof(decoder_shape, context), MAX_CONTEXT},
};

/* Those above, and norm, norm_epsilon, activation, gated_mlp, attention_scale, rope_frequencies, token_embedding,
 * position_embedding, layers and head. */
enum { DECODER_FIELDS = COUNT_OF(counts) + 10 };

typedef struct {
    tensor_finder *find;
    const void *tensors;
    qerror *err;
} reader;

static bool read_rope(const cJSON *frequencies, decoder_shape *shape, qerror *err) {
    if (!cJSON_IsArray(frequencies) || (uint32_t)cJSON_GetArraySize(frequencies) > shape->head_size / 2)
        return fail(err, "\"rope_frequencies\" must be a list of at most half a head's size");
    const cJSON *frequency;
    cJSON_ArrayForEach(frequency, frequencies) {
        if (!cJSON_IsNumber(frequency) || !(frequency->valuedouble >= 0 && frequency->valuedouble <= 1e6))
            return fail(err, "\"rope_frequencies\" must hold numbers from 0 to 1e6");
        shape->rope_frequencies[shape->rope_pairs++] = (float)frequency->valuedouble;
    }
    return true;
}

static bool read_shape(const cJSON *section, decoder_shape *shape, qerror *err) {
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (!json_need_u32(section, counts[i].key, 1, counts[i].max, (void *)((char *)shape + counts[i].offset), err))
            return false;
    int norm, activation_kind;
    double epsilon = -1, scale = -1;
    if (!json_need_choice(section, "norm", norm_names, NORM_KINDS, &norm, err) ||
        !json_need_choice(section, "activation", activation_names, ACTIVATION_KINDS, &activation_kind, err) ||
        !json_get_number(section, "norm_epsilon", 0, 1, &epsilon, err) ||
        !json_get_number(section, "attention_scale", 0, 1e6, &scale, err) ||
        !json_get_bool(section, "gated_mlp", &shape->gated_mlp, err) ||
        !read_rope(json_member(section, "rope_frequencies"), shape, err))
        return false;
    /* A property from a later release changes the arithmetic, so it cannot be skipped. */
    if (cJSON_GetArraySize(section) != DECODER_FIELDS || epsilon < 0 || scale < 0)
        return fail(err, "it does not have exactly the fields that this release knows; upgrade qpack");
    if (shape->heads % shape->kv_heads) return fail(err, "\"kv_heads\" must divide \"heads\"");
    shape->norm = (norm_kind)norm;
    shape->activation = (activation)activation_kind;
    shape->norm_epsilon = (float)epsilon;
    shape->attention_scale = (float)scale;
    return true;
}

/* Leaves *tensor NULL if the member is absent. */
static bool read_tensor(const reader *in, const cJSON *object, const char *key, const qtensor **tensor) {
    const char *name = NULL;
    if (!json_get_text(object, key, &name, in->err)) return false;
    *tensor = name ? in->find(in->tensors, name) : NULL;
    return !name || *tensor || fail(in->err, "there is no tensor %s", name);
}

static bool read_module(const reader *in, const cJSON *object, module *out) {
    return read_tensor(in, object, "weight", &out->weight) && read_tensor(in, object, "bias", &out->bias);
}

static bool check_vector(const qtensor *tensor, uint32_t length, qerror *err) {
    return !tensor || (!tensor->is_matrix && tensor->type->is_float && tensor->shape.elements == length) ||
           fail(err, "%s must be a plain vector of %" PRIu32 " floats", tensor->name, length);
}

static bool check_matrix(const qtensor *tensor, uint32_t min_rows, uint32_t columns, qerror *err) {
    if (!tensor) return fail(err, "a matrix is not named");
    return (tensor->is_matrix && tensor->slices == 1 && tensor->layout.rows >= min_rows &&
            tensor->layout.columns == columns) ||
           fail(err, "%s must be a matrix of %" PRIu32 " columns and at least %" PRIu32 " rows", tensor->name, columns,
                min_rows);
}

static bool check_unscaled(const qtensor *matrix, qerror *err) {
    return !matrix->layout.encoding.column_scales ||
           fail(err, "%s has column scales, which only the one matrix of a stage without a norm may have",
                matrix->name);
}

static bool check_table(const qtensor *table, uint32_t min_rows, uint32_t columns, qerror *err) {
    return check_matrix(table, min_rows, columns, err) && check_unscaled(table, err);
}

static bool read_stage(const reader *in, const cJSON *object, stage_widths widths, decoder_stage *stage) {
    const cJSON *parts = json_member(object, "linear"), *part;
    if (!cJSON_IsArray(parts) || cJSON_GetArraySize(parts) > MAX_LINEAR_PARTS)
        return fail(in->err, "\"linear\" must be a list of at most %d layers", MAX_LINEAR_PARTS);
    if (!read_module(in, json_member(object, "norm"), &stage->norm) ||
        !check_vector(stage->norm.weight, widths.in, in->err) || !check_vector(stage->norm.bias, widths.in, in->err))
        return false;
    uint32_t rows = 0;
    cJSON_ArrayForEach(part, parts) {
        module *linear = &stage->linear.parts[stage->linear.count++];
        if (!read_module(in, part, linear) || !check_matrix(linear->weight, 1, widths.in, in->err) ||
            !check_vector(linear->bias, linear->weight->layout.rows, in->err))
            return false;
        if ((stage->norm.weight || cJSON_GetArraySize(parts) > 1) && !check_unscaled(linear->weight, in->err))
            return false;
        rows += linear->weight->layout.rows;
    }
    return rows == widths.out || fail(in->err, "expected %" PRIu32 " rows in all, found %" PRIu32, widths.out, rows);
}

stage_widths decoder_stage_widths(const decoder_shape *shape, stage_role role) {
    switch (role) {
    case STAGE_QKV: return (stage_widths){shape->width, decoder_qkv_width(shape)};
    case STAGE_ATTENTION_OUT: return (stage_widths){shape->heads * shape->head_size, shape->width};
    case STAGE_MLP_IN: return (stage_widths){shape->width, shape->mlp_width * (shape->gated_mlp ? 2 : 1)};
    default: return (stage_widths){shape->mlp_width, shape->width};
    }
}

static bool read_layer(const reader *in, const cJSON *object, const decoder_shape *shape, decoder_layer *layer) {
    for (stage_role role = 0; role < LAYER_STAGES; role++)
        if (!read_stage(in, json_member(object, stage_names[role]), decoder_stage_widths(shape, role),
                        &layer->stages[role]))
            return fail_in(in->err, "%s", stage_names[role]);
    const linear_stack *mlp = &layer->stages[STAGE_MLP_IN].linear;
    return !shape->gated_mlp || (mlp->count == 2 && mlp->parts[0].weight->layout.rows == shape->mlp_width) ||
           fail(in->err, "a gated MLP needs a gate and an up matrix of one size");
}

bool decoder_from_json(decoder *model, const cJSON *section, tensor_finder *find, const void *tensors, qerror *err) {
    *model = (decoder){0};
    const reader in = {find, tensors, err};
    decoder_shape *shape = &model->shape;
    if (!read_shape(section, shape, err) || !read_tensor(&in, section, "token_embedding", &model->token_embedding) ||
        !read_tensor(&in, section, "position_embedding", &model->position_embedding) ||
        !check_table(model->token_embedding, shape->vocabulary, shape->width, err) ||
        (model->position_embedding && !check_table(model->position_embedding, shape->context, shape->width, err)))
        return false;

    const cJSON *layers = json_member(section, "layers"), *layer;
    int count = cJSON_IsArray(layers) ? cJSON_GetArraySize(layers) : 0;
    if (count < 1 || count > MAX_LAYERS) return fail(err, "\"layers\" must list 1 to %d layers", MAX_LAYERS);
    model->layers = must_alloc((size_t)count, sizeof *model->layers);
    cJSON_ArrayForEach(layer, layers) {
        if (!read_layer(&in, layer, shape, &model->layers[shape->layers]))
            return fail_in(err, "layer %" PRIu32, shape->layers);
        shape->layers++;
    }
    stage_widths head = {shape->width, shape->vocabulary};
    return read_stage(&in, json_member(section, "head"), head, &model->head) || fail_in(err, "head");
}

static cJSON *name_to_json(const qtensor *tensor) {
    return tensor ? cJSON_CreateString(tensor->name) : cJSON_CreateNull();
}

static cJSON *module_to_json(const module *source) {
    if (!source->weight) return cJSON_CreateNull();
    cJSON *object = must(cJSON_CreateObject());
    cJSON_AddItemToObject(object, "weight", name_to_json(source->weight));
    cJSON_AddItemToObject(object, "bias", name_to_json(source->bias));
    return object;
}

static cJSON *stage_to_json(const decoder_stage *stage) {
    cJSON *object = must(cJSON_CreateObject());
    cJSON_AddItemToObject(object, "norm", module_to_json(&stage->norm));
    cJSON *parts = cJSON_AddArrayToObject(object, "linear");
    for (uint32_t i = 0; i < stage->linear.count; i++)
        cJSON_AddItemToArray(parts, module_to_json(&stage->linear.parts[i]));
    return object;
}

cJSON *decoder_to_json(const decoder *model) {
    const decoder_shape *shape = &model->shape;
    cJSON *section = must(cJSON_CreateObject());
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const uint32_t *count = (const void *)((const char *)shape + counts[i].offset);
        cJSON_AddNumberToObject(section, counts[i].key, *count);
    }
    cJSON_AddStringToObject(section, "norm", norm_names[shape->norm]);
    cJSON_AddNumberToObject(section, "norm_epsilon", shape->norm_epsilon);
    cJSON_AddStringToObject(section, "activation", activation_names[shape->activation]);
    cJSON_AddBoolToObject(section, "gated_mlp", shape->gated_mlp);
    cJSON_AddNumberToObject(section, "attention_scale", shape->attention_scale);
    cJSON_AddItemToObject(section, "rope_frequencies",
                          cJSON_CreateFloatArray(shape->rope_frequencies, (int)shape->rope_pairs));
    cJSON_AddItemToObject(section, "token_embedding", name_to_json(model->token_embedding));
    cJSON_AddItemToObject(section, "position_embedding", name_to_json(model->position_embedding));
    cJSON *layers = cJSON_AddArrayToObject(section, "layers");
    for (uint32_t i = 0; i < shape->layers; i++) {
        cJSON *layer = must(cJSON_CreateObject());
        for (stage_role role = 0; role < LAYER_STAGES; role++)
            cJSON_AddItemToObject(layer, stage_names[role], stage_to_json(&model->layers[i].stages[role]));
        cJSON_AddItemToArray(layers, layer);
    }
    cJSON_AddItemToObject(section, "head", stage_to_json(&model->head));
    return section;
}

void decoder_free(decoder *model) {
    free(model->layers);
    model->layers = NULL;
}
