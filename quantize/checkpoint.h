/* A checkpoint on disk: its config, its tensors and its small files. Opening reads headers alone. */
#pragma once

#include "common/name_index.h"
#include "quantize/safetensors.h"

typedef struct {
    arena strings;
    const char *folder;
    cJSON *config;     /* config.json, or one made for Meta's or gpt-fast's Llama; else NULL */
    cJSON *model_args; /* the numbers that a PyTorch file keeps under that key, or NULL */
    input_file *shards;
    size_t shard_count;
    source_list tensors;
    name_index by_name;
    view_cache *views;
    cJSON *descriptions; /* by name: what the files say of tensors beyond their elements */

    /* Of a checkpoint that is already quantized, `tensors` has each coded weight in place of its parts. */
    const char *quantized_by; /* its quant_method, else NULL */
    bool omits_activations;   /* it quantizes activations or the KV cache in a way that is not carried over */
    source_tensor *stored;    /* the tensors as the files have them */
    struct coded_cache *codes;
} checkpoint;

/* `location` is a folder, a safetensors or PyTorch file, an index.json, or "owner/model" in the local Hugging Face
 * cache. Close it either way. */
bool checkpoint_open(checkpoint *source, const char *location, qerror *err);
void checkpoint_close(checkpoint *source);

/* Fails if a shard was written since it was opened. */
bool checkpoint_check_unchanged(const checkpoint *source, qerror *err);

const source_tensor *checkpoint_find(const checkpoint *source, const char *name);

/* The path of a file in the checkpoint's folder, or NULL if there is none. */
const char *checkpoint_file(checkpoint *source, const char *name);

/* Leaves *object NULL if the file does not exist. Delete it even after a failure. */
bool checkpoint_read_json(checkpoint *source, const char *name, cJSON **object, qerror *err);

/* The config's model_type, or "unknown". */
const char *checkpoint_architecture(const checkpoint *source);
uint64_t checkpoint_bytes(const checkpoint *source);
