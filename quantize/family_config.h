/* Reads a checkpoint's config as its family does. */
#pragma once

#include "quantize/family.h"

typedef struct {
    uint32_t window, rope; /* as in decoder_attention */
    uint32_t chosen;       /* experts, if the layer has any; 0 in a family without */
} layer_config;

/* What the tensors show, the config is not asked for: which layers have experts, how many, and how wide. */
typedef struct {
    decoder_shape shape; /* its mlp_width is that of a layer without experts */
    layer_config layers[MAX_LAYERS];
    bool tied, normalizes_head;
    bool qkv_bias, attention_out_bias, mlp_bias;
    bool head_norms;
    bool norms_come_first; /* else each follows its sum */
    bool lacks_final_norm;
    bool renormalizes, shared_expert;
} family_config;

/* Fails, naming the key, on a value out of range or a feature that is not implemented. */
bool family_read_config(const family *kind, const cJSON *config, family_config *out, qerror *err);
