/* FP8 as DeepSeek and transformers write it, with a scale for each block, or with one for the whole matrix. */
#include "quantize/import/importer.h"

typedef struct {
    uint32_t rows, columns;
} block_size;

static bool read_module(importer *self, const void *context) {
    if (peek_part(self, ".weight")->type->bytes > 1) return true;
    /* Despite its name, the first of these multiplies too. */
    const char *ending = peek_part(self, ".weight_scale") ? ".weight_scale" : ".weight_scale_inv";
    const source_tensor *codes, *scales = peek_part(self, ending);
    block_size block = *(const block_size *)context;
    if (scales && scales->shape.elements == 1 && !json_member(self->config, "weight_block_size"))
        block = (block_size){0};
    coded_weight weight = {.method = "fp8"};
    return need_part(self, ".weight", "F8_E4M3", &codes) && weight_set_byte_codes(self, &weight, codes, 8) &&
           weight_set_scales(self, &weight, ending, block.rows, block.columns) && weight_hand_in(self, &weight);
}

bool import_fp8(importer *self) {
    block_size block = {128, 128};
    drop_activation_scales(self);
    self->source->omits_activations = true; /* even dynamic scales are for each block, and ours for each token */
    return check_setting(self, self->config, "fmt", "e4m3") &&
           check_setting(self, self->config, "expert_dtype", "fp8") &&
           check_setting(self, self->config, "activation_scheme", "dynamic, static") &&
           get_block_setting(self, self->config, "weight_block_size", &block.rows, &block.columns) &&
           for_each_module(self, ".weight", read_module, &block);
}
