#include "quantize/tensor_names.h"

#include <string.h>

/* Text models inside multimodal ones: as transformers holds them, as it saves them, and taken out of them. */
#define NESTED_BASES \
    .bases = {"model.language_model.", "language_model.model.", "model.", ""}, .head_bases = {"", "language_model."}

/* With its experts as transformers holds those of every family. */
const tensor_names llama_names = {
    .bases = {"model.", ""},
    .head_bases = {""},
    .layer = "layers.",
    .parts = {[PART_TOKENS] = "embed_tokens",
              [PART_FINAL_NORM] = "norm",
              [PART_HEAD] = "lm_head",
              [PART_ATTENTION_NORM] = "input_layernorm",
              [PART_QUERY] = "self_attn.q_proj",
              [PART_KEY] = "self_attn.k_proj",
              [PART_VALUE] = "self_attn.v_proj",
              [PART_QUERY_NORM] = "self_attn.q_norm",
              [PART_KEY_NORM] = "self_attn.k_norm",
              [PART_ATTENTION_OUT] = "self_attn.o_proj",
              [PART_MLP_NORM] = "post_attention_layernorm",
              [PART_ROUTER] = "mlp.gate",
              [PART_GATE] = "mlp.gate_proj",
              [PART_UP] = "mlp.up_proj",
              [PART_DOWN] = "mlp.down_proj",
              [PART_EXPERT_GATE] = "mlp.experts.gate_up_proj",
              [PART_EXPERT_UP] = "mlp.experts.gate_up_proj",
              [PART_EXPERT_DOWN] = "mlp.experts.down_proj"},
    .buffers = {".inv_freq"},
};

const tensor_names meta_names = {
    .bases = {""},
    .head_bases = {""},
    .layer = "layers.",
    .parts = {[PART_TOKENS] = "tok_embeddings",
              [PART_FINAL_NORM] = "norm",
              [PART_HEAD] = "output",
              [PART_ATTENTION_NORM] = "attention_norm",
              [PART_QUERY] = "attention.wq",
              [PART_KEY] = "attention.wk",
              [PART_VALUE] = "attention.wv",
              [PART_ATTENTION_OUT] = "attention.wo",
              [PART_MLP_NORM] = "ffn_norm",
              [PART_GATE] = "feed_forward.w1",
              [PART_UP] = "feed_forward.w3",
              [PART_DOWN] = "feed_forward.w2"},
    .buffers = {"rope.freqs"},
    .paired_rope = true,
};

#define ONE_QKV(name) [PART_QUERY] = (name), [PART_KEY] = (name), [PART_VALUE] = (name)

const tensor_names gpt_fast_names = {&meta_names, .parts = {ONE_QKV("attention.wqkv")}, .paired_rope = true};

const tensor_names gpt2_names = {
    .bases = {"transformer.", ""},
    .head_bases = {""},
    .layer = "h.",
    .parts = {[PART_TOKENS] = "wte",
              [PART_POSITIONS] = "wpe",
              [PART_FINAL_NORM] = "ln_f",
              [PART_HEAD] = "lm_head",
              [PART_ATTENTION_NORM] = "ln_1",
              ONE_QKV("attn.c_attn"),
              [PART_ATTENTION_OUT] = "attn.c_proj",
              [PART_MLP_NORM] = "ln_2",
              [PART_UP] = "mlp.c_fc",
              [PART_DOWN] = "mlp.c_proj"},
    .buffers = {".attn.bias", ".attn.masked_bias"},
    .transposed = true,
};

const tensor_names opt_names = {
    &llama_names,
    .bases = {"model.decoder.", "decoder."},
    .parts = {[PART_POSITIONS] = "embed_positions",
              [PART_EMBEDDING_PROJECTION] = "project_in",
              [PART_FINAL_NORM] = "final_layer_norm",
              [PART_HEAD_PROJECTION] = "project_out",
              [PART_ATTENTION_NORM] = "self_attn_layer_norm",
              [PART_ATTENTION_OUT] = "self_attn.out_proj",
              [PART_MLP_NORM] = "final_layer_norm",
              [PART_UP] = "fc1",
              [PART_DOWN] = "fc2"},
    .buffers = {"decoder.version"},
};

const tensor_names phi3_names = {
    &llama_names,
    .parts = {ONE_QKV("self_attn.qkv_proj"), [PART_GATE] = "mlp.gate_up_proj", [PART_UP] = "mlp.gate_up_proj"},
};

const tensor_names gemma_names = {
    &llama_names,
    NESTED_BASES,
    .parts = {[PART_ATTENTION_OUT_NORM] = "post_attention_layernorm",
              [PART_MLP_NORM] = "pre_feedforward_layernorm",
              [PART_MLP_OUT_NORM] = "post_feedforward_layernorm"},
};

const tensor_names baichuan_names = {&llama_names, .parts = {ONE_QKV("self_attn.W_pack")}};

const tensor_names aria_names = {
    &llama_names,
    NESTED_BASES,
    .parts = {[PART_ROUTER] = "mlp.router",
              [PART_SHARED_GATE] = "mlp.shared_experts.gate_proj",
              [PART_SHARED_UP] = "mlp.shared_experts.up_proj",
              [PART_SHARED_DOWN] = "mlp.shared_experts.down_proj"},
    .transposed_experts = true,
};

const tensor_names saved_aria_names = {
    &aria_names,
    .parts = {[PART_EXPERT_GATE] = "mlp.experts.fc1",
              [PART_EXPERT_UP] = "mlp.experts.fc1",
              [PART_EXPERT_DOWN] = "mlp.experts.fc2"},
    .transposed_experts = true,
};

const tensor_names hunyuan_image_names = {
    &llama_names,
    .parts = {[PART_TOKENS] = "wte",
              [PART_FINAL_NORM] = "ln_f",
              ONE_QKV("self_attn.qkv_proj"),
              [PART_QUERY_NORM] = "self_attn.query_layernorm",
              [PART_KEY_NORM] = "self_attn.key_layernorm",
              [PART_ROUTER] = "mlp.gate.wg",
              [PART_GATE] = "mlp.gate_and_up_proj",
              [PART_UP] = "mlp.gate_and_up_proj",
              [PART_SHARED_GATE] = "mlp.shared_mlp.gate_and_up_proj",
              [PART_SHARED_UP] = "mlp.shared_mlp.gate_and_up_proj",
              [PART_SHARED_DOWN] = "mlp.shared_mlp.down_proj",
              [PART_EXPERT_GATE] = "mlp.experts.#.gate_and_up_proj",
              [PART_EXPERT_UP] = "mlp.experts.#.gate_and_up_proj",
              [PART_EXPERT_DOWN] = "mlp.experts.#.down_proj"},
    .up_first = true,
    .grouped_qkv = true,
};

const tensor_names mixtral_names = {
    &llama_names,
    .parts = {[PART_ROUTER] = "block_sparse_moe.gate",
              [PART_EXPERT_GATE] = "block_sparse_moe.experts.#.w1",
              [PART_EXPERT_UP] = "block_sparse_moe.experts.#.w3",
              [PART_EXPERT_DOWN] = "block_sparse_moe.experts.#.w2"},
};

const tensor_names qwen_moe_names = {
    &llama_names,
    .parts = {[PART_EXPERT_GATE] = "mlp.experts.#.gate_proj",
              [PART_EXPERT_UP] = "mlp.experts.#.up_proj",
              [PART_EXPERT_DOWN] = "mlp.experts.#.down_proj"},
};

static void inherit_list(const char **own, const char *const *parents) {
    if (!own[0]) memcpy(own, parents, MAX_NAME_LIST * sizeof *own);
}

tensor_names tensor_names_complete(const tensor_names *names) {
    tensor_names whole = *names;
    for (const tensor_names *parent = names->like; parent; parent = parent->like) {
        inherit_list(whole.bases, parent->bases);
        inherit_list(whole.head_bases, parent->head_bases);
        inherit_list(whole.buffers, parent->buffers);
        if (!whole.layer) whole.layer = parent->layer;
        for (network_part part = 0; part < NETWORK_PARTS; part++)
            if (!whole.parts[part]) whole.parts[part] = parent->parts[part];
    }
    return whole;
}
