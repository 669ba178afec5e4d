/* The model families that qrun can run, as data: how each spells its config and its tensors. */
#pragma once

#include "format/decoder.h"

enum { MAX_FAMILY_LIST = 4 };

/* A config key, and the value that transformers assumes without it. A NULL key means that the value is fixed. */
typedef struct {
    const char *key;
    double fallback;
} setting;

typedef struct {
    const char *norm; /* or NULL */
    const char *linear[MAX_LINEAR_PARTS];
    setting bias;
} family_stage;

typedef struct {
    const char *model_type;

    /* A fallback of 0 means: as many as heads; width / heads; four times the width. */
    setting layers, width, heads, kv_heads, head_size, mlp_width, vocabulary, context;
    const char *aliases[MAX_FAMILY_LIST][2]; /* one of those keys, and a second spelling that wins over it */
    setting norm_epsilon, tied;
    double rope_theta; /* its fallback; 0 for a family without RoPE */
    const char *activation_key, *activation_fallback;
    norm_kind norm;
    bool gated_mlp;
    setting only_as_fallback[MAX_FAMILY_LIST]; /* switches whose other state is not implemented */

    /* Module names. A checkpoint may leave out `base`, which goes before all of them but the head. */
    const char *base, *token_embedding, *position_embedding, *final_norm, *head;
    const char *layer; /* followed by the layer's number, a dot and a stage's names */
    family_stage stages[LAYER_STAGES];
    bool transposed;                      /* the layers' matrices are [in, out] */
    const char *buffers[MAX_FAMILY_LIST]; /* endings of tensors that hold no learned values, and are dropped */
} family;

typedef struct {
    decoder_shape shape;
    bool tied;
    bool has_bias[LAYER_STAGES];
} family_config;

/* NULL for a family that qrun cannot run. */
const family *family_named(const char *model_type);

/* Fails, naming the key, on a value out of range or a feature that is not implemented. */
bool family_read_config(const family *kind, const cJSON *config, family_config *out, qerror *err);
