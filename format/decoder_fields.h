/* The names in the decoder section, which its reader and its writer share. */
#pragma once

#include "format/decoder.h"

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

/* A member of decoder_shape, which the section holds under the member's own name. */
typedef struct {
    const char *key;
    size_t offset;
    enum { FIELD_COUNT, FIELD_NUMBER, FIELD_SWITCH } kind;
    uint32_t min, max;
} shape_field;

#define SHAPE_MEMBER(name) #name, offsetof(decoder_shape, name)

static const shape_field shape_fields[] = {
    {SHAPE_MEMBER(width), FIELD_COUNT, 1, MAX_WIDTH},
    {SHAPE_MEMBER(embedding_width), FIELD_COUNT, 1, MAX_WIDTH},
    {SHAPE_MEMBER(vocabulary), FIELD_COUNT, 1, MAX_MATRIX_SIDE},
    {SHAPE_MEMBER(heads), FIELD_COUNT, 1, MAX_HEADS},
    {SHAPE_MEMBER(kv_heads), FIELD_COUNT, 1, MAX_HEADS},
    {SHAPE_MEMBER(head_size), FIELD_COUNT, 1, MAX_HEAD_SIZE},
    {SHAPE_MEMBER(context), FIELD_COUNT, 1, MAX_CONTEXT},
    {SHAPE_MEMBER(first_position_row), FIELD_COUNT, 0, MAX_CONTEXT},
    {SHAPE_MEMBER(short_context), FIELD_COUNT, 0, MAX_CONTEXT},
    {SHAPE_MEMBER(embedding_scale), FIELD_NUMBER, 0, 1000000},
    {SHAPE_MEMBER(norm_epsilon), FIELD_NUMBER, 0, 1},
    {SHAPE_MEMBER(attention_scale), FIELD_NUMBER, 0, 1000000},
    {SHAPE_MEMBER(score_cap), FIELD_NUMBER, 0, 1000000},
    {SHAPE_MEMBER(logit_cap), FIELD_NUMBER, 0, 1000000},
    {SHAPE_MEMBER(norm_adds_one), .kind = FIELD_SWITCH},
    {SHAPE_MEMBER(gated_mlp), .kind = FIELD_SWITCH},
    {SHAPE_MEMBER(alibi), .kind = FIELD_SWITCH},
    {SHAPE_MEMBER(head_norms_follow_rope), .kind = FIELD_SWITCH},
};
