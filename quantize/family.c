#include "quantize/family.h"

#include "common/memory.h"
#include "quantize/rope.h"

#include <assert.h>
#include <math.h>
#include <string.h>

static const family families[] = {
    {
        .model_type = "llama",
        .layers = {"num_hidden_layers", 32},
        .width = {"hidden_size", 4096},
        .heads = {"num_attention_heads", 32},
        .kv_heads = {"num_key_value_heads", 0},
        .head_size = {"head_dim", 0},
        .mlp_width = {"intermediate_size", 11008},
        .vocabulary = {"vocab_size", 32000},
        .context = {"max_position_embeddings", 2048},
        .norm_epsilon = {"rms_norm_eps", 1e-6},
        .tied = {"tie_word_embeddings", false},
        .rope_theta = 1e4,
        .activation_key = "hidden_act",
        .activation_fallback = "silu",
        .norm = NORM_RMS,
        .gated_mlp = true,
        .base = "model.",
        .token_embedding = "embed_tokens",
        .final_norm = "norm",
        .head = "lm_head",
        .layer = "layers.",
        .stages[STAGE_QKV] = {"input_layernorm",
                              {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                              {"attention_bias", false}},
        .stages[STAGE_ATTENTION_OUT] = {NULL, {"self_attn.o_proj"}, {"attention_bias", false}},
        .stages[STAGE_MLP_IN] = {"post_attention_layernorm", {"mlp.gate_proj", "mlp.up_proj"}, {"mlp_bias", false}},
        .stages[STAGE_MLP_OUT] = {NULL, {"mlp.down_proj"}, {"mlp_bias", false}},
        .buffers = {".inv_freq"},
    },
    {
        .model_type = "gpt2",
        .layers = {"n_layer", 12},
        .width = {"n_embd", 768},
        .heads = {"n_head", 12},
        .mlp_width = {"n_inner", 0},
        .vocabulary = {"vocab_size", 50257},
        .context = {"n_positions", 1024},
        .aliases = {{"n_layer", "num_hidden_layers"},
                    {"n_embd", "hidden_size"},
                    {"n_head", "num_attention_heads"},
                    {"n_positions", "max_position_embeddings"}},
        .norm_epsilon = {"layer_norm_epsilon", 1e-5},
        .tied = {"tie_word_embeddings", true},
        .activation_key = "activation_function",
        .activation_fallback = "gelu_new",
        .norm = NORM_LAYER,
        .only_as_fallback = {{"scale_attn_weights", true},
                             {"scale_attn_by_inverse_layer_idx", false},
                             {"add_cross_attention", false}},
        .base = "transformer.",
        .token_embedding = "wte",
        .position_embedding = "wpe",
        .final_norm = "ln_f",
        .head = "lm_head",
        .layer = "h.",
        .stages[STAGE_QKV] = {"ln_1", {"attn.c_attn"}, {NULL, true}},
        .stages[STAGE_ATTENTION_OUT] = {NULL, {"attn.c_proj"}, {NULL, true}},
        .stages[STAGE_MLP_IN] = {"ln_2", {"mlp.c_fc"}, {NULL, true}},
        .stages[STAGE_MLP_OUT] = {NULL, {"mlp.c_proj"}, {NULL, true}},
        .transposed = true,
        .buffers = {".attn.bias", ".attn.masked_bias"},
    },
};

const family *family_named(const char *model_type) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (strcmp(families[i].model_type, model_type) == 0) return &families[i];
    return NULL;
}

static bool read_count(const family *kind, const cJSON *config, setting from, uint32_t max, uint32_t *count,
                       qerror *err) {
    *count = (uint32_t)from.fallback;
    if (!from.key) return true;
    for (size_t i = 0; i < MAX_FAMILY_LIST && kind->aliases[i][0]; i++)
        if (strcmp(kind->aliases[i][0], from.key) == 0 && json_member(config, kind->aliases[i][1]))
            from.key = kind->aliases[i][1];
    return json_get_u32(config, from.key, 1, max, count, err);
}

static bool read_switch(const cJSON *config, setting from, bool *on, qerror *err) {
    *on = from.fallback != 0;
    return !from.key || json_get_bool(config, from.key, on, err);
}

static bool read_counts(const family *kind, const cJSON *config, decoder_shape *shape, qerror *err) {
    if (!read_count(kind, config, kind->layers, MAX_LAYERS, &shape->layers, err) ||
        !read_count(kind, config, kind->width, MAX_WIDTH / 4, &shape->width, err) ||
        !read_count(kind, config, kind->heads, MAX_HEADS, &shape->heads, err) ||
        !read_count(kind, config, kind->kv_heads, MAX_HEADS, &shape->kv_heads, err) ||
        !read_count(kind, config, kind->head_size, MAX_HEAD_SIZE, &shape->head_size, err) ||
        !read_count(kind, config, kind->mlp_width, MAX_WIDTH, &shape->mlp_width, err) ||
        !read_count(kind, config, kind->vocabulary, MAX_MATRIX_SIDE, &shape->vocabulary, err) ||
        !read_count(kind, config, kind->context, MAX_CONTEXT, &shape->context, err))
        return false;
    assert(shape->heads > 0);
    if (!shape->kv_heads) shape->kv_heads = shape->heads;
    if (!shape->mlp_width) shape->mlp_width = 4 * shape->width;
    if (!shape->head_size && (shape->width % shape->heads || shape->width / shape->heads > MAX_HEAD_SIZE))
        return fail(err, "\"%s\" must divide \"%s\" into heads of at most %d", kind->heads.key, kind->width.key,
                    MAX_HEAD_SIZE);
    if (!shape->head_size) shape->head_size = shape->width / shape->heads;
    return shape->heads % shape->kv_heads == 0 ||
           fail(err, "\"%s\" must divide \"%s\"", kind->kv_heads.key, kind->heads.key);
}

static bool read_activation(const family *kind, const cJSON *config, activation *out, qerror *err) {
    static const struct {
        const char *name;
        activation function;
    } known[] = {
        {"silu", ACTIVATION_SILU},           {"swish", ACTIVATION_SILU},
        {"gelu", ACTIVATION_GELU},           {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"relu", ACTIVATION_RELU},
    };
    const char *name = kind->activation_fallback;
    if (!json_get_text(config, kind->activation_key, &name, err)) return false;
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        *out = known[i].function;
        if (strcmp(known[i].name, name) == 0) return true;
    }
    return fail(err, "\"%s\" is \"%s\", which this release does not implement", kind->activation_key, name);
}

static bool read_switches(const family *kind, const cJSON *config, family_config *out, qerror *err) {
    for (size_t i = 0; i < MAX_FAMILY_LIST; i++) {
        setting fixed = kind->only_as_fallback[i];
        bool on;
        if (!read_switch(config, fixed, &on, err)) return false;
        if (on != (fixed.fallback != 0))
            return fail(err, "\"%s\" is %s, which this release does not implement", fixed.key, on ? "true" : "false");
    }
    for (stage_role role = 0; role < LAYER_STAGES; role++)
        if (!read_switch(config, kind->stages[role].bias, &out->has_bias[role], err)) return false;
    return read_switch(config, kind->tied, &out->tied, err);
}

bool family_read_config(const family *kind, const cJSON *config, family_config *out, qerror *err) {
    *out = (family_config){.shape = {.norm = kind->norm, .gated_mlp = kind->gated_mlp}};
    decoder_shape *shape = &out->shape;
    double epsilon = kind->norm_epsilon.fallback;
    if (!read_counts(kind, config, shape, err) || !read_activation(kind, config, &shape->activation, err) ||
        !read_switches(kind, config, out, err) || !json_get_number(config, kind->norm_epsilon.key, 0, 1, &epsilon, err))
        return false;
    shape->norm_epsilon = (float)epsilon;
    shape->attention_scale = (float)(1 / sqrt(shape->head_size));
    return kind->rope_theta == 0 || rope_read_config(config, kind->rope_theta, shape, err);
}
