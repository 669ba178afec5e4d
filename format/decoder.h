/* The canonical decoder (SPEC.md, "decoder"): every model family is this one network with other properties. */
#pragma once

#include "format/tensor.h"

enum {
    MAX_LAYERS = 1024,
    MAX_WIDTH = 1 << 20,
    MAX_HEADS = 1024,
    MAX_HEAD_SIZE = 256,
    MAX_CONTEXT = 1 << 24,
    MAX_LINEAR_PARTS = 3,
};

typedef enum { NORM_RMS, NORM_LAYER, NORM_KINDS } norm_kind;
typedef enum { ACTIVATION_SILU, ACTIVATION_GELU_TANH, ACTIVATION_GELU, ACTIVATION_RELU, ACTIVATION_KINDS } activation;

typedef struct {
    uint32_t layers, width, mlp_width, vocabulary;
    uint32_t heads, kv_heads, head_size; /* query head h reads key and value head h / (heads / kv_heads) */
    uint32_t context;                    /* the positions that the model was made for */
    norm_kind norm;
    float norm_epsilon;
    activation activation;
    bool gated_mlp;
    float attention_scale;
    uint32_t rope_pairs; /* element i < rope_pairs of a head turns with element i + rope_pairs; 0 without RoPE */
    float rope_frequencies[MAX_HEAD_SIZE / 2]; /* radians a position, with any scaling applied */
} decoder_shape;

/* A norm's gain or a linear layer's matrix, and its bias if it has one. */
typedef struct {
    const qtensor *weight, *bias;
} module;

/* Linear layers that read the same input and whose outputs are laid end to end. */
typedef struct {
    uint32_t count;
    module parts[MAX_LINEAR_PARTS];
} linear_stack;

/* A layer is four of these in a row; the model ends with a fifth. */
typedef struct {
    module norm; /* applied to the input first, if it has a weight */
    linear_stack linear;
} decoder_stage;

typedef enum { STAGE_QKV, STAGE_ATTENTION_OUT, STAGE_MLP_IN, STAGE_MLP_OUT, LAYER_STAGES } stage_role;

typedef struct {
    decoder_stage stages[LAYER_STAGES]; /* the parts of a gated STAGE_MLP_IN are the gate, then up */
} decoder_layer;

typedef struct {
    decoder_shape shape;
    const qtensor *token_embedding;
    const qtensor *position_embedding; /* or NULL */
    decoder_layer *layers;
    decoder_stage head;
} decoder;

static inline uint32_t decoder_qkv_width(const decoder_shape *shape) {
    return (shape->heads + 2 * shape->kv_heads) * shape->head_size;
}

/* The columns of a stage's matrices, and their rows added up. */
typedef struct {
    uint32_t in, out;
} stage_widths;

stage_widths decoder_stage_widths(const decoder_shape *shape, stage_role role);

typedef const qtensor *tensor_finder(const void *tensors, const char *name);

/* Reads a decoder section, and checks every tensor that it names against the shape. */
bool decoder_from_json(decoder *model, const cJSON *section, tensor_finder *find, const void *tensors, qerror *err);
cJSON *decoder_to_json(const decoder *model);
void decoder_free(decoder *model);
