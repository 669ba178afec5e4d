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
    MAX_ROPES = 2,
    MAX_EXPERTS = 4096,
    MAX_CHOSEN_EXPERTS = 64,
};

typedef enum { NORM_RMS, NORM_LAYER, NORM_KINDS } norm_kind;
typedef enum { ACTIVATION_SILU, ACTIVATION_GELU_TANH, ACTIVATION_GELU, ACTIVATION_RELU, ACTIVATION_KINDS } activation;

typedef struct {
    float gain;                           /* multiplies the cosines and the sines */
    float frequencies[MAX_HEAD_SIZE / 2]; /* radians a position, with any scaling applied */
} rope_table;

typedef struct {
    uint32_t layers, width, vocabulary;
    uint32_t embedding_width;
    uint32_t heads, kv_heads, head_size; /* query head h reads key and value head h / (heads / kv_heads) */
    uint32_t context;                    /* the positions that the model was made for */
    uint32_t mlp_width, experts, chosen; /* each the largest of any layer */

    float embedding_scale;
    uint32_t first_position_row;
    norm_kind norm;
    float norm_epsilon;
    bool norm_adds_one; /* a norm's gain is its weight plus 1 */
    activation activation;
    bool gated_mlp;

    float attention_scale;
    float score_cap, logit_cap; /* x becomes cap * tanh(x / cap), unless the cap is 0 */
    bool alibi;
    bool head_norms_follow_rope;
    uint32_t rope_pairs; /* element i < rope_pairs of a head turns with element i + rope_pairs */
    uint32_t rope_count;
    rope_table ropes[MAX_ROPES];
    uint32_t short_context; /* if not 0, every position of a longer text takes the second table in place of the first */
} decoder_shape;

/* A norm's weight or one slice of a linear layer's matrices, and its bias if it has one. */
typedef struct {
    const qtensor *weight, *bias;
    uint32_t slice;
} decoder_module;

/* Linear layers that read the same input and whose outputs are laid end to end. */
typedef struct {
    uint32_t count;
    decoder_module parts[MAX_LINEAR_PARTS];
} linear_stack;

/* A layer is four of these in a row; the model ends with a fifth. A module without a weight is left out. */
typedef struct {
    decoder_module norm; /* of the input */
    linear_stack linear;
    decoder_module output_norm,
        sum_norm; /* where the result is added to the token's state: of the result, and of the sum */
} decoder_stage;

typedef enum { STAGE_QKV, STAGE_ATTENTION_OUT, STAGE_MLP_IN, STAGE_MLP_OUT, LAYER_STAGES } stage_role;

enum { NO_ROPE = MAX_ROPES };

typedef struct {
    uint32_t window; /* a query sees this many positions, its own included; 0 for all */
    uint32_t rope;   /* one of the shape's tables, or NO_ROPE */
    decoder_module query_norm, key_norm;
} decoder_attention;

typedef struct {
    linear_stack in, out;
} expert;

/* The router and the experts read the input of STAGE_MLP_IN, after its norm. */
typedef struct {
    uint32_t count, chosen; /* 0 in a dense layer */
    bool renormalizes;      /* the softmax is over the chosen experts alone */
    linear_stack router;
    expert *experts;
} expert_mixture;

typedef struct {
    /* The parts of a gated STAGE_MLP_IN are the gate, then up. Beside a mixture, the two MLP stages are its shared
     * expert, or have no parts. */
    decoder_stage stages[LAYER_STAGES];
    decoder_attention attention;
    expert_mixture mixture;
} decoder_layer;

typedef struct {
    decoder_shape shape;
    const qtensor *token_embedding;
    const qtensor *position_embedding; /* or NULL */
    decoder_layer *layers;
    decoder_stage head;
    decoder_stage embedding_projection, head_projection; /* from and to embedding_width; they may have no parts */
} decoder;

static inline uint32_t decoder_qkv_width(const decoder_shape *shape) {
    return (shape->heads + 2 * shape->kv_heads) * shape->head_size;
}

/* The most columns of any matrix. */
uint32_t decoder_widest_input(const decoder_shape *shape);

/* The stage that reads the state after the last layer. */
static inline const decoder_stage *decoder_last_stage(const decoder *model) {
    return model->head_projection.linear.count ? &model->head_projection : &model->head;
}

/* ALiBi adds this to a head's score for each position that the key lies after the query. 0 without ALiBi. */
float decoder_alibi_slope(const decoder_shape *shape, uint32_t head);

void decoder_free(decoder *model);
