/* What an export will hold, settled before anything is written. A target is one library's checkpoint format: it judges
 * each linear layer by its encoding and its scales, and lists the tensors that stand for it. */
#pragma once

#include "common/memory.h"
#include "format/export/linear_layer.h"

enum { MAX_PARTS = 6, MAX_TARGET_FILES = 2 };

typedef struct export_part export_part;

/* Writes all of a part to `out`. */
typedef void export_fill(const unpacked_layer *layer, const export_part *part, void *out);

/* One tensor of the export. */
struct export_part {
    const char *name;
    const dtype *type;
    tensor_shape shape;
    export_fill *fill; /* a layer's part has this, or else `bytes` */
    const void *bytes;
    uint64_t offset; /* in its shard's data */
};

/* One tensor of the file: a layer that stays quantized, or else a single part with its values. */
typedef struct {
    const qtensor *tensor;
    linear_layer *layer;
    export_part *parts;
    size_t part_count;
} export_item;

typedef struct export_target export_target;

typedef struct {
    arena memory;
    const qfile *file;
    const export_target *target; /* NULL for floats */
    export_item *items;
    size_t item_count;
    linear_layer *layers;
    size_t layer_count;
    const char **float_modules; /* under their bare names, all that a loader might otherwise expect to be quantized */
    size_t float_module_count;
    const qtensor *float_expert; /* one that has a tensor of its own and is not quantized, if there is any */
    cJSON *description;          /* the target's config or map */
    buffer notes;                /* lines for the user */
} export_plan;

struct export_target {
    const char *name;
    bool takes_transposed, takes_head, takes_experts;
    bool is_fused_by_vllm;
    bool is_float32;                     /* all floats are, and so is the config's dtype */
    bool is_in_config;                   /* the description is config.json's quantization_config */
    const char *files[MAX_TARGET_FILES]; /* each holds the description */

    /* Why the layer cannot be held exactly, or NULL. What the flags above rule out does not come here. */
    const char *(*objection)(const linear_layer *layer);
    /* The name of the nearest scheme that can be, or an empty text if the layer's shape rules out all. */
    short_text (*nearest)(const linear_layer *layer);
    /* Checks the layers as a whole, may narrow their groups, and fills the description. */
    bool (*describe)(export_plan *plan, qerror *err);
    void (*list_parts)(export_plan *plan, export_item *item);
};

extern const export_target compressed_tensors_target, bitsandbytes_target, awq_target, gptq_target, quanto_target;

/* Free the plan either way. */
bool export_plan_make(export_plan *plan, const qfile *file, const export_target *target, qerror *err);
void export_plan_free(export_plan *plan);

static inline uint64_t part_bytes(const export_part *part) {
    return part->shape.elements * part->type->bytes;
}

/* The rest is for targets. */

static inline tensor_shape vector_shape(uint64_t length) {
    return (tensor_shape){1, {length}, length};
}

static inline tensor_shape table_shape(uint64_t rows, uint64_t columns) {
    return (tensor_shape){2, {rows, columns}, rows * columns};
}

/* Adds the tensor "<module>.<suffix>". A constant's bytes must last as long as the plan. */
void add_part(export_plan *plan, export_item *item, const char *suffix, const char *type, tensor_shape shape,
              export_fill *fill);
void add_constant(export_plan *plan, export_item *item, const char *suffix, const char *type, tensor_shape shape,
                  const void *bytes);

/* Fails with the reason and the nearest scheme, which is empty if there is none. */
bool refuse_tensor(const export_plan *plan, const qtensor *tensor, const char *reason, const char *scheme, qerror *err);

/* Fails because the target cannot hold `layer` beside `other`. */
bool refuse_mixture(const export_plan *plan, const linear_layer *layer, const linear_layer *other, const char *reason,
                    short_text scheme_for_both, qerror *err);
