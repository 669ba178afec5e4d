/* How checkpoints name and arrange a decoder's tensors, as data. */
#pragma once

typedef enum {
    PART_TOKENS,
    PART_POSITIONS,
    PART_EMBEDDING_PROJECTION,
    PART_FINAL_NORM,
    PART_HEAD_PROJECTION,
    PART_HEAD,

    FIRST_LAYER_PART,
    PART_ATTENTION_NORM = FIRST_LAYER_PART,
    PART_QUERY, /* a matrix that makes queries, keys and values is named three times */
    PART_KEY,
    PART_VALUE,
    PART_QUERY_NORM,
    PART_KEY_NORM,
    PART_ATTENTION_OUT,
    PART_ATTENTION_OUT_NORM,
    PART_MLP_NORM,
    PART_MLP_OUT_NORM,
    PART_ROUTER,

    /* Three of each kind of MLP. One matrix that holds both the gate and its partner is named twice. */
    PART_GATE,
    PART_UP,
    PART_DOWN,
    PART_SHARED_GATE,
    PART_SHARED_UP,
    PART_SHARED_DOWN,
    PART_EXPERT_GATE, /* a # stands for the expert's number; without one, a tensor holds all the experts */
    PART_EXPERT_UP,
    PART_EXPERT_DOWN,
    NETWORK_PARTS
} network_part;

enum { MAX_NAME_LIST = 4 };

/* A layout takes whatever text it leaves out from the one that it is `like`. */
typedef struct tensor_names {
    const struct tensor_names *like;
    const char *bases[MAX_NAME_LIST];      /* one of them goes before every name but the head's */
    const char *head_bases[MAX_NAME_LIST]; /* and one of these before the head's */
    const char *layer;                     /* followed by the layer's number, a dot and a part's name */
    const char *parts[NETWORK_PARTS];
    const char *buffers[MAX_NAME_LIST]; /* endings of tensors that hold no learned values, and are dropped */

    bool transposed;         /* the layers' matrices are [in, out] */
    bool transposed_experts; /* only the experts' are */
    bool up_first;           /* in a matrix that holds the gate too */
    bool paired_rope;        /* RoPE turns neighbouring elements of a head, and not its two halves */
    bool grouped_qkv;        /* each key and value head follows its query heads */
} tensor_names;

extern const tensor_names llama_names, meta_names, gpt_fast_names, gpt2_names, opt_names, phi3_names, gemma_names,
    baichuan_names, aria_names, saved_aria_names, hunyuan_image_names, mixtral_names, qwen_moe_names;

/* The layout with all that it leaves out filled in. */
tensor_names tensor_names_complete(const tensor_names *names);
