/* What the readers of the libraries' layouts share: finding a module's tensors, checking them, and handing in the
 * weight that they make up. */
#pragma once

#include "quantize/checkpoint.h"
#include "quantize/import/coded_weight.h"

typedef struct {
    checkpoint *source;
    const cJSON *config; /* the quantization_config, or the file that stands for it */
    const char *where;   /* which of them, for messages */
    const char *module;  /* the one being read */
    bool *is_part;       /* for each tensor: it belongs to a quantized module */
    source_tensor *made; /* for each tensor: the weight whose codes it holds, else zeroed */
    qerror *err;
} importer;

/* One for each library. Each fails on a config or a tensor that it does not understand. */
bool import_awq(importer *self);
bool import_bitsandbytes(importer *self);
bool import_compressed_tensors(importer *self);
bool import_fp8(importer *self);
bool import_gptq(importer *self);
bool import_quanto(importer *self);
bool import_torchao(importer *self);

/* Makes `name` the module, less its ending, if it has that ending. */
bool enter_module(importer *self, const char *name, const char *ending);

/* Calls `step` for each module that has a tensor with this ending. */
typedef bool module_step(importer *self, const void *context);
bool for_each_module(importer *self, const char *ending, module_step *step, const void *context);

/* A part is the tensor whose name is the module's and an ending. Peeking leaves it among the model's own tensors. */
const source_tensor *peek_part(importer *self, const char *ending);
const source_tensor *take_part(importer *self, const char *ending);

/* Takes a part that must exist and have this dtype, which may be ANY_FLOAT or NULL for any at all. */
#define ANY_FLOAT "BF16, F16 or F32"
bool need_part(importer *self, const char *ending, const char *type, const source_tensor **part);

bool check_shape(importer *self, const source_tensor *part, tensor_shape expected);
bool check_elements(importer *self, const source_tensor *part, uint64_t expected);

/* Lets the shape pass if it has two sides that a matrix can have. */
bool check_is_matrix(importer *self, const source_tensor *part);
bool holds_only_zeros(importer *self, const source_tensor *part, bool *only_zeros);

/* Each of these fills in more of a weight, in this order. Sides are checked. */
bool weight_set_shape(importer *self, coded_weight *weight, uint64_t rows, uint64_t columns);

/* In place of that, for a part of I8 or F8_E4M3 that has the weight's shape. */
bool weight_set_byte_codes(importer *self, coded_weight *weight, const source_tensor *codes, uint32_t bits);

/* Scales of [bands, groups], or [groups, rows]. A band or a group of 0 is the whole side. */
bool weight_set_scales(importer *self, coded_weight *weight, const char *ending, uint64_t band, uint64_t group);
bool weight_set_transposed_scales(importer *self, coded_weight *weight, const char *ending, uint64_t group);

/* Optional parts: zero points of I8 in the shape of the scales, and each column's group. */
bool weight_set_byte_zeros(importer *self, coded_weight *weight, const char *ending);
bool weight_set_group_index(importer *self, coded_weight *weight, const char *ending);

/* The module's ".weight" is then that, in place of the parts that were taken. Returns true. */
bool weight_hand_in(importer *self, coded_weight *weight);

/* Fails: the config's member has a value that is not implemented. */
bool refuse_setting(importer *self, const char *key, const cJSON *value, const char *expected);

/* The same unless the member is absent, or one of `choices`, which reads like "a, b", in any case. */
bool check_setting(importer *self, const cJSON *object, const char *key, const char *choices);

/* An optional whole number from 1 on. -1, which stands for a whole side, gives 0. */
bool get_size_setting(importer *self, const cJSON *object, const char *key, uint32_t *size);

/* Two such numbers, as a list. */
bool get_block_setting(importer *self, const cJSON *object, const char *key, uint32_t *rows, uint32_t *columns);

/* Takes every scale and zero point that serves activations or the KV cache, and notes that they go unused. */
void drop_activation_scales(importer *self);
