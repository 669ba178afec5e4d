#include "quantize/family_config.h"

#include "common/memory.h"
#include "quantize/rope.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    cJSON *values; /* of every setting of the family, under the key that gives it */
    cJSON *keys;   /* from each setting's name to that key */
    qerror *err;
} settings;

static cJSON *parse_constant(const char *json) {
    return must(cJSON_Parse(json));
}

/* An explicit null counts: it turns off what the fallback would turn on. */
static void add_setting(settings *known, const setting *wanted, const cJSON *config) {
    if (cJSON_HasObjectItem(known->keys, wanted->name)) return;
    const char *key = wanted->keys[0] ? wanted->keys[0] : wanted->name;
    if (wanted->keys[1] && !json_member(config, key)) key = wanted->keys[1];
    const cJSON *given = *key ? cJSON_GetObjectItemCaseSensitive(config, key) : NULL;
    if (!*key) key = wanted->name;
    cJSON_AddStringToObject(known->keys, wanted->name, key);
    cJSON_AddItemToObject(known->values, key, given ? cJSON_Duplicate(given, true) : parse_constant(wanted->fallback));
}

/* One that no value has, if the family lacks the setting. */
static const char *key_of(const settings *known, const char *name) {
    const char *key = json_text(known->keys, name);
    return key ? key : "";
}

static const cJSON *value_of(const settings *known, const char *name) {
    return json_member(known->values, key_of(known, name));
}

/* Each of these leaves its result alone if the setting has no value. */

static bool get_count(const settings *known, const char *name, uint32_t min, uint32_t max, uint32_t *count) {
    return json_get_u32(known->values, key_of(known, name), min, max, count, known->err);
}

static bool get_switch(const settings *known, const char *name, bool *on) {
    return json_get_bool(known->values, key_of(known, name), on, known->err);
}

static bool get_float(const settings *known, const char *name, double min, double max, float *value) {
    double number = *value;
    bool ok = json_get_number(known->values, key_of(known, name), min, max, &number, known->err);
    *value = (float)number;
    return ok;
}

static bool need_count(const settings *known, const char *name, uint32_t max, uint32_t *count) {
    return json_need_u32(known->values, key_of(known, name), 1, max, count, known->err);
}

static bool read_counts(const settings *known, decoder_shape *shape) {
    if (!need_count(known, "num_hidden_layers", MAX_LAYERS, &shape->layers) ||
        !need_count(known, "hidden_size", MAX_WIDTH / 4, &shape->width) ||
        !need_count(known, "num_attention_heads", MAX_HEADS, &shape->heads) ||
        !need_count(known, "vocab_size", MAX_MATRIX_SIDE, &shape->vocabulary) ||
        !need_count(known, "max_position_embeddings", MAX_CONTEXT, &shape->context))
        return false;
    shape->kv_heads = shape->heads;
    shape->mlp_width = 4 * shape->width;
    shape->embedding_width = shape->width;
    if (!get_count(known, "num_key_value_heads", 1, MAX_HEADS, &shape->kv_heads) ||
        !get_count(known, "head_dim", 1, MAX_HEAD_SIZE, &shape->head_size) ||
        !get_count(known, "intermediate_size", 1, MAX_WIDTH, &shape->mlp_width) ||
        !get_count(known, "word_embed_proj_dim", 1, MAX_WIDTH, &shape->embedding_width))
        return false;
    const char *heads = key_of(known, "num_attention_heads");
    if (!shape->head_size && (shape->width % shape->heads || shape->width / shape->heads > MAX_HEAD_SIZE))
        return fail(known->err, "\"%s\" must divide \"%s\" into heads of at most %d", heads,
                    key_of(known, "hidden_size"), MAX_HEAD_SIZE);
    if (!shape->head_size) shape->head_size = shape->width / shape->heads;
    return shape->heads % shape->kv_heads == 0 ||
           fail(known->err, "\"%s\" must divide \"%s\"", key_of(known, "num_key_value_heads"), heads);
}

static bool read_activation(const settings *known, activation *out) {
    static const struct {
        const char *name;
        activation function;
    } functions[] = {
        {"silu", ACTIVATION_SILU},           {"swish", ACTIVATION_SILU},
        {"gelu", ACTIVATION_GELU},           {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"relu", ACTIVATION_RELU},
    };
    const char *key = key_of(known, "hidden_act"), *name = "";
    if (!json_need_text(known->values, key, &name, known->err)) return false;
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        *out = functions[i].function;
        if (strcmp(functions[i].name, name) == 0) return true;
    }
    return fail(known->err, "\"%s\" is \"%s\", which this release does not implement", key, name);
}

static bool read_numbers(const settings *known, decoder_shape *shape) {
    float score_divisor = (float)shape->head_size;
    if (!value_of(known, "rms_norm_eps"))
        return fail(known->err, "\"%s\" must be a number", key_of(known, "rms_norm_eps"));
    bool ok = get_float(known, "rms_norm_eps", 0, 1, &shape->norm_epsilon) &&
              get_float(known, "query_pre_attn_scalar", 1e-3, 1e9, &score_divisor) &&
              get_float(known, "attn_logit_softcapping", 1e-3, 1e6, &shape->score_cap) &&
              get_float(known, "final_logit_softcapping", 1e-3, 1e6, &shape->logit_cap);
    shape->attention_scale = (float)(1 / sqrt((double)score_divisor));
    return ok;
}

static bool read_switches(const settings *known, family_config *out) {
    const struct {
        const char *name;
        bool *on;
    } switches[] = {
        {"tie_word_embeddings", &out->tied},
        {"norm_head", &out->normalizes_head},
        {"qkv_bias", &out->qkv_bias},
        {"attention_out_bias", &out->attention_out_bias},
        {"mlp_bias", &out->mlp_bias},
        {"use_qk_norm", &out->head_norms},
        {"do_layer_norm_before", &out->norms_come_first},
        {"_remove_final_layer_norm", &out->lacks_final_norm},
        {"norm_topk_prob", &out->renormalizes},
        {"shared_expert", &out->shared_expert},
        {"alibi", &out->shape.alibi},
    };
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        if (!get_switch(known, switches[i].name, switches[i].on)) return false;
    out->lacks_final_norm |= !out->norms_come_first;
    return !(out->tied && out->normalizes_head) ||
           fail(known->err, "a normalized head cannot be tied to the embedding");
}

/* A setting's entry for one layer, or the setting itself if it is no list. NULL if there is no value. */
static bool get_for_layer(const settings *known, const char *name, uint32_t layer, const cJSON **value) {
    const cJSON *whole = value_of(known, name);
    *value = cJSON_IsArray(whole) ? cJSON_GetArrayItem(whole, (int)layer) : whole;
    return *value || !whole || fail(known->err, "\"%s\" has no entry for layer %" PRIu32, key_of(known, name), layer);
}

static bool get_count_for_layer(const settings *known, const char *name, uint32_t layer, uint32_t max,
                                uint32_t *count) {
    const cJSON *value;
    if (!get_for_layer(known, name, layer, &value)) return false;
    if (value && !json_is_count(value, max))
        return fail(known->err, "\"%s\" must hold whole numbers up to %" PRIu32, key_of(known, name), max);
    if (value) *count = (uint32_t)value->valuedouble;
    return true;
}

/* `is_exempt` comes in as the family's own reason, if it has one, to give this layer no window. */
static bool read_window(const settings *known, uint32_t layer, bool is_exempt, uint32_t *window) {
    uint32_t period = 0, first = 0;
    bool is_used = true;
    const cJSON *type;
    if (!get_switch(known, "use_sliding_window", &is_used) ||
        (is_used && !get_count(known, "sliding_window", 1, MAX_CONTEXT, window)) ||
        !get_count(known, "sliding_window_pattern", 1, MAX_LAYERS, &period) ||
        !get_count(known, "max_window_layers", 0, UINT32_MAX, &first) ||
        !get_for_layer(known, "layer_types", layer, &type))
        return false;
    is_exempt |= layer < first || (period && (layer + 1) % period == 0);
    if (type) {
        const char *name = cJSON_IsString(type) ? type->valuestring : "";
        is_exempt = strcmp(name, "full_attention") == 0;
        if (!is_exempt && strcmp(name, "sliding_attention") != 0)
            return fail(known->err, "\"layer_types\" must hold \"full_attention\" and \"sliding_attention\" alone");
    }
    if (is_exempt) *window = 0;
    return true;
}

static bool read_layer(const family *kind, const settings *known, uint32_t layer, family_config *config) {
    layer_config *out = &config->layers[layer];
    uint32_t interval = 0;
    if (!get_count(known, "no_rope_layer_interval", 1, MAX_LAYERS, &interval)) return false;
    uint32_t has_rope = !interval || (layer + 1) % interval; /* which is what a 1 in no_rope_layers means too */
    if (!get_count_for_layer(known, "no_rope_layers", layer, 1, &has_rope) ||
        !get_count_for_layer(known, "num_experts_per_tok", layer, MAX_CHOSEN_EXPERTS, &out->chosen) ||
        !read_window(known, layer, interval && has_rope, &out->window))
        return false;
    out->rope = !has_rope || !config->shape.rope_count ? NO_ROPE : out->window && kind->windowed_rope_theta > 0;
    return true;
}

static bool check_required(const family *kind, const cJSON *config, qerror *err) {
    for (size_t i = 0; i < COUNT_OF(kind->required) && kind->required[i][0]; i++) {
        const char *key = kind->required[i][0], *json = kind->required[i][1];
        cJSON *implemented = parse_constant(json);
        bool ok = !json_member(config, key) || cJSON_Compare(json_member(config, key), implemented, true);
        cJSON_Delete(implemented);
        if (!ok) return fail(err, "\"%s\" is not %s, which is all that this release implements", key, json);
    }
    return true;
}

static bool read_settings(const family *kind, const settings *known, const cJSON *config, family_config *out) {
    decoder_shape *shape = &out->shape;
    if (!check_required(kind, config, known->err) || (kind->infer && !kind->infer(config, known->values, known->err)) ||
        !read_counts(known, shape) || !read_activation(known, &shape->activation) || !read_numbers(known, shape) ||
        !read_switches(known, out))
        return false;
    shape->embedding_scale = kind->scales_embedding ? sqrtf((float)shape->width) : 1;
    if (kind->rope_theta > 0 && !shape->alibi && !rope_read_config(kind, config, known->values, shape, known->err))
        return false;
    for (uint32_t layer = 0; layer < shape->layers; layer++)
        if (!read_layer(kind, known, layer, out)) return false;
    return true;
}

bool family_read_config(const family *kind, const cJSON *config, family_config *out, qerror *err) {
    *out = (family_config){.shape = {.first_position_row = kind->first_position_row,
                                     .norm = kind->norm,
                                     .norm_adds_one = kind->norm_adds_one,
                                     .gated_mlp = !kind->plain_mlp,
                                     .head_norms_follow_rope = kind->head_norms_follow_rope}};
    const cJSON *nested = json_member(config, "text_config"), *text = cJSON_IsObject(nested) ? nested : config;
    settings known = {must(cJSON_CreateObject()), must(cJSON_CreateObject()), err};
    for (const setting *own = kind->settings; own < kind->settings + MAX_SETTINGS && own->name; own++)
        add_setting(&known, own, text);
    for (const setting *common = common_settings; common->name; common++)
        add_setting(&known, common, text);
    /* In a multimodal model, the head belongs to the whole. */
    bool ok = read_settings(kind, &known, text, out) && json_get_bool(config, "tie_word_embeddings", &out->tied, err);
    cJSON_Delete(known.values);
    cJSON_Delete(known.keys);
    return ok;
}
