/* Small random checkpoints in awkward sizes, with norms and biases far from their defaults. They are the same on every
 * machine, so that logits recorded from transformers can be kept without the weights. */
#pragma once

#include "common/json.h"
#include "common/memory.h"
#include "common/random.h"
#include "quantize/pack.h"

typedef enum {
    TINY_LLAMA,      /* GQA, llama3 RoPE scaling in the old spelling, biases, its own head; bf16 */
    TINY_TIED_LLAMA, /* one KV head, a head size of its own, linear scaling in the new spelling; f16 */
    TINY_GPT2,       /* f32, saved without the "transformer." prefix and with its masks */
    TINY_KINDS
} tiny_kind;

enum { TINY_VOCABULARY = 301, TINY_CONTEXT = 160, TINY_PROMPT_TOKENS = 150, MAX_TINY_TENSORS = 160 };

extern const char *const tiny_names[TINY_KINDS];

typedef struct {
    const char *name, *type;
    tensor_shape shape;
    float *values;
} tiny_tensor;

/* Tests change whatever they like before they save it. */
typedef struct {
    arena memory;
    random_state random;
    cJSON *config;
    tiny_tensor tensors[MAX_TINY_TENSORS];
    size_t count;
} tiny_model;

/* A roughly normal value with a deviation of 1. */
float random_normal(random_state *random);

tiny_model *tiny_model_make(tiny_kind kind);

/* The other families are data: tests/data/families has a config for each, and the tensors that its own code saves. A
 * NULL ends the list. */
extern const char *const tiny_families[];
tiny_model *tiny_family_make(const char *name);

/* With no tensors yet. */
tiny_model *tiny_model_from_config(const char *config);

/* Values are mean + deviation * random_normal(). */
tiny_tensor *tiny_model_add(tiny_model *tiny, const char *name, const char *type, tensor_shape shape, float mean,
                            float deviation);
tiny_tensor *tiny_model_find(tiny_model *tiny, const char *name);
void tiny_model_remove(tiny_model *tiny, const char *name);
void tiny_model_set(tiny_model *tiny, const char *key, const char *json);

/* Writes config.json and the weights, with an index if there are several shards. Frees the model; returns `folder`. */
const char *tiny_model_save(tiny_model *tiny, const char *folder, size_t shards);

/* Gives a saved model a tokenizer in which each byte is its own id, and a chat template. Returns `folder`. */
enum { BEGIN = 256, END = 257 }; /* its special tokens, <b> and <e> */
const char *add_byte_tokenizer(const char *folder);

tensor_shape shape_of(uint64_t first, uint64_t second, uint64_t third); /* a 0 ends it */
void tiny_prompt(int32_t tokens[TINY_PROMPT_TOKENS]);

/* Packs a folder, as qpack would with these rules. Without options, AWQ samples a few hundred tokens. */
bool pack_with_options(const char *folder, const char *rules_json, const char *path, const pack_options *options,
                       qerror *err);
bool pack_for_goal(const char *folder, const char *rules_json, pack_goal goal, const char *path,
                   const pack_options *options, qerror *err);
bool pack_with_rules(const char *folder, const char *rules_json, const char *path, qerror *err);

/* Saves a tiny model in the scratch folder under its tiny_names entry, packs it, and returns the file's path. */
const char *pack_tiny(tiny_kind kind, const char *rules_json);
const char *pack_tiny_family(const char *name, const char *rules_json);
