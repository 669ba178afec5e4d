#include "quantize/family.h"

#include "common/memory.h"

#include <string.h>

/* Most settings have the key that is their name. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

/* No config has this key, so the fallback always holds. */
#define FIXED .keys = {""}

/* clang-format off */

/* Llama's. Without a value, there are as many key heads as heads, they divide the width, and the MLP has four widths. */
const setting common_settings[] = {
    {"num_hidden_layers", "32"}, {"hidden_size", "4096"}, {"intermediate_size", "11008"}, {"vocab_size", "32000"},
    {"num_attention_heads", "32"}, {"num_key_value_heads", "null"}, {"head_dim", "null"},
    {"max_position_embeddings", "2048"}, {"rms_norm_eps", "1e-6"}, {"hidden_act", "\"silu\""},
    {"tie_word_embeddings", "false"}, {"do_layer_norm_before", "true", FIXED},
    {0},
};

#define ATTENTION_BIAS {"qkv_bias", "false", {"attention_bias"}}, {"attention_out_bias", "false", {"attention_bias"}}
#define ALL_BIASES(key) {"qkv_bias", "true", {key}}, {"attention_out_bias", "true", {key}}, {"mlp_bias", "true", {key}}
#define QWEN {"vocab_size", "151936"}, {"max_position_embeddings", "32768"}, \
    {"use_sliding_window", "false"}, {"sliding_window", "4096"}
#define MISTRAL {"intermediate_size", "14336"}, {"num_key_value_heads", "8"}, {"max_position_embeddings", "131072"}
#define GEMMA {"num_hidden_layers", "26"}, {"hidden_size", "2304"}, {"intermediate_size", "9216"}, \
    {"num_attention_heads", "8"}, {"num_key_value_heads", "4"}, {"head_dim", "256"}, {"query_pre_attn_scalar", "256"}, \
    {"hidden_act", "\"gelu_pytorch_tanh\"", {"hidden_activation"}}, {"tie_word_embeddings", "true"}, ATTENTION_BIAS, \
    {"sliding_window", "4096"}, {"layer_types", "null"}

static bool infer_baichuan(const cJSON *config, cJSON *settings, qerror *err);

static const family families[] = {
    {
        {"llama"}, {&llama_names, &meta_names, &gpt_fast_names},
        {ATTENTION_BIAS, {"mlp_bias", "false"}},
        .rope_theta = 1e4,
    },
    {
        {"mistral"}, {&llama_names, &meta_names, &gpt_fast_names},
        {MISTRAL, {"sliding_window", "4096"}, {"layer_types", "null"}},
        .rope_theta = 1e4,
    },
    {
        {"mixtral"}, {&llama_names, &mixtral_names},
        {MISTRAL, {"rms_norm_eps", "1e-5"}, {"sliding_window", "null"}, {"num_experts_per_tok", "2"},
         {"norm_topk_prob", "true", FIXED}},
        .rope_theta = 1e6,
    },
    {
        {"qwen2"}, {&llama_names},
        {QWEN, {"qkv_bias", "true", FIXED}, {"max_window_layers", "28"}, {"layer_types", "null"}},
        .rope_theta = 1e4,
    },
    {
        {"qwen3"}, {&llama_names},
        {QWEN, ATTENTION_BIAS, {"head_dim", "128"}, {"use_qk_norm", "true", FIXED}, {"max_window_layers", "28"},
         {"layer_types", "null"}},
        .rope_theta = 1e4,
    },
    {
        {"qwen3_moe"}, {&llama_names, &qwen_moe_names},
        {QWEN, ATTENTION_BIAS, {"num_hidden_layers", "24"}, {"hidden_size", "2048"}, {"intermediate_size", "6144"},
         {"num_key_value_heads", "4"}, {"use_qk_norm", "true", FIXED}, {"num_experts_per_tok", "8"},
         {"norm_topk_prob", "false"}},
        .rope_theta = 1e4,
    },
    {
        {"smollm3"}, {&llama_names},
        {ATTENTION_BIAS, {"mlp_bias", "false"}, {"num_hidden_layers", "36"}, {"hidden_size", "2048"},
         {"num_attention_heads", "16"}, {"num_key_value_heads", "4"}, {"vocab_size", "128256"},
         {"max_position_embeddings", "32768"}, {"tie_word_embeddings", "true"}, {"no_rope_layers", "null"},
         {"no_rope_layer_interval", "4"}, {"use_sliding_window", "false"}, {"sliding_window", "null"},
         {"layer_types", "null"}},
        .rope_theta = 2e6,
    },
    {
        {"phi3"}, {&phi3_names},
        {{"hidden_size", "3072"}, {"intermediate_size", "8192"}, {"vocab_size", "32064"}, {"rms_norm_eps", "1e-5"},
         {"max_position_embeddings", "4096"}, {"original_max_position_embeddings", "4096"}, {"sliding_window", "null"}},
        .rope_theta = 1e4, .rope_types = {{"su", "longrope"}, {"yarn", "longrope"}}, .partial_rope = true,
    },
    {
        {"gemma2"}, {&gemma_names},
        {GEMMA, {"vocab_size", "256000"}, {"max_position_embeddings", "8192"}, {"sliding_window_pattern", "2", FIXED},
         {"attn_logit_softcapping", "50"}, {"final_logit_softcapping", "30"}},
        {{"use_bidirectional_attention", "false"}},
        .rope_theta = 1e4, .norm_adds_one = true, .scales_embedding = true,
    },
    {
        {"gemma3_text", "gemma3"}, {&gemma_names},
        {GEMMA, {"vocab_size", "262208"}, {"max_position_embeddings", "131072"}, {"sliding_window_pattern", "6"},
         {"use_qk_norm", "true", FIXED}, {"final_logit_softcapping", "null"}},
        {{"use_bidirectional_attention", "false"}, {"attn_logit_softcapping", "null"}},
        .rope_theta = 1e6, .windowed_rope_theta = 1e4, .norm_adds_one = true, .scales_embedding = true,
    },
    {
        {"gpt2"}, {&gpt2_names},
        {{"num_hidden_layers", "12", {"num_hidden_layers", "n_layer"}},
         {"hidden_size", "768", {"hidden_size", "n_embd"}},
         {"num_attention_heads", "12", {"num_attention_heads", "n_head"}},
         {"max_position_embeddings", "1024", {"max_position_embeddings", "n_positions"}},
         {"intermediate_size", "null", {"n_inner"}}, {"rms_norm_eps", "1e-5", {"layer_norm_epsilon"}},
         {"hidden_act", "\"gelu_new\"", {"activation_function"}}, {"vocab_size", "50257"},
         {"num_key_value_heads", "null", FIXED}, {"head_dim", "null", FIXED}, {"tie_word_embeddings", "true"},
         ALL_BIASES("")},
        {{"scale_attn_weights", "true"}, {"scale_attn_by_inverse_layer_idx", "false"}, {"add_cross_attention", "false"}},
        .norm = NORM_LAYER, .plain_mlp = true,
    },
    {
        {"opt"}, {&opt_names},
        {{"num_hidden_layers", "12"}, {"hidden_size", "768"}, {"num_attention_heads", "12"}, {"vocab_size", "50272"},
         {"intermediate_size", "3072", {"ffn_dim"}}, {"hidden_act", "\"relu\"", {"activation_function"}},
         {"rms_norm_eps", "1e-5", FIXED}, {"num_key_value_heads", "null", FIXED}, {"head_dim", "null", FIXED},
         {"tie_word_embeddings", "true"}, {"word_embed_proj_dim", "null"}, {"do_layer_norm_before", "true"},
         {"_remove_final_layer_norm", "false"}, ALL_BIASES("enable_bias")},
        {{"layer_norm_elementwise_affine", "true"}},
        .norm = NORM_LAYER, .plain_mlp = true, .first_position_row = 2,
    },
    {
        {"baichuan"}, {&baichuan_names},
        {{"vocab_size", "64000"}, {"max_position_embeddings", "4096", {"max_position_embeddings", "model_max_length"}},
         {"num_key_value_heads", "null", FIXED}, {"head_dim", "null", FIXED}, {"alibi", "null"}, {"norm_head", "null"}},
        .rope_theta = 1e4, .infer = infer_baichuan,
    },
    {
        {"aria_text", "aria_moe_lm", "aria"}, {&aria_names, &saved_aria_names},
        {ATTENTION_BIAS, {"mlp_bias", "false"}, {"num_experts_per_tok", "2", {"moe_topk"}},
         {"norm_topk_prob", "true", FIXED}, {"shared_expert", "true", FIXED}},
        .rope_theta = 1e4,
    },
    {
        {"hunyuan_image_3_moe"}, {&hunyuan_image_names},
        {{"vocab_size", "290943"}, {"rms_norm_eps", "1e-5"}, {"head_dim", "null", {"attention_head_dim"}},
         {"use_qk_norm", "false"}, {"num_experts_per_tok", "1", {"moe_topk"}}, {"norm_topk_prob", "true", FIXED},
         {"shared_expert", "false", {"use_mixed_mlp_moe"}}},
        {{"attention_bias", "false"}, {"mlp_bias", "false"}, {"hidden_act", "\"silu\""}, {"use_cla", "false"},
         {"use_mla", "false"}, {"use_rotary_pos_emb", "true"}, {"norm_topk_prob", "true"},
         {"group_limited_greedy", "false"}},
        .rope_theta = 1e4, .rope_types = {{"custom", "default"}}, .head_norms_follow_rope = true,
    },
};

/* clang-format on */

const family *family_named(const char *model_type) {
    for (const family *kind = families; kind < families + COUNT_OF(families); kind++)
        for (size_t i = 0; i < COUNT_OF(kind->model_types) && kind->model_types[i]; i++)
            if (strcmp(kind->model_types[i], model_type) == 0) return kind;
    return NULL;
}

static void settle(cJSON *settings, const char *name, bool value) {
    if (!json_member(settings, name)) cJSON_ReplaceItemInObjectCaseSensitive(settings, name, cJSON_CreateBool(value));
}

/* The four releases share one model_type, and differ in code that comes with the checkpoint. The 7B models have RoPE,
 * and a max_position_embeddings for it. Version 2 has the larger vocabulary, and normalizes its head. */
static bool infer_baichuan(const cJSON *config, cJSON *settings, qerror *err) {
    enum { WIDTH_7B = 4096, WIDTH_13B = 5120, FIRST_VOCABULARY = 64000, SECOND_VOCABULARY = 125696 };
    double width = cJSON_GetNumberValue(json_member(settings, "hidden_size"));
    double vocabulary = cJSON_GetNumberValue(json_member(settings, "vocab_size"));
    settle(settings, "alibi",
           width == WIDTH_13B || (width != WIDTH_7B && !json_member(config, "max_position_embeddings")));

    const char *class_name = cJSON_GetStringValue(cJSON_GetArrayItem(json_member(config, "architectures"), 0));
    if (vocabulary >= FIRST_VOCABULARY)
        settle(settings, "norm_head", vocabulary >= SECOND_VOCABULARY);
    else if (class_name && cJSON_IsFalse(json_member(settings, "alibi"))) /* only the first 7B spells it BaiChuan */
        settle(settings, "norm_head", strcmp(class_name, "BaiChuanForCausalLM") != 0);
    return json_member(settings, "norm_head") ||
           fail(err,
                "the vocabulary's size does not tell Baichuan 1 from 2; add \"norm_head\": false for 1 or true for 2");
}
