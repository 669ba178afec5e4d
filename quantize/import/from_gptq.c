/* GPTQ's layout, and AWQ's, which has the same tensors and packs them along the other side. */
#include "quantize/import/importer.h"

#include <strings.h>

typedef struct {
    uint32_t bits, group;
    bool zeros_are_less_one;
    bool varies; /* modules may have other bits and groups, which their shapes then tell */
} gptq_settings;

/* Early packers gave every layer a bias, whether the model had one or not. */
static bool mark_idle_bias(importer *self) {
    const source_tensor *bias = peek_part(self, ".bias");
    source_tensor *tensors = self->source->tensors.items;
    return !bias || holds_only_zeros(self, bias, &tensors[bias - tensors].is_idle);
}

static bool is_gptq_width(uint64_t bits) {
    return bits == 2 || bits == 3 || bits == 4 || bits == 8;
}

/* If the shapes fit nothing, the checks that follow say so. */
static void infer_settings(importer *self, uint64_t words, uint64_t columns, gptq_settings *own) {
    const source_tensor *scales = peek_part(self, ".scales");
    if (is_gptq_width(words * 32 / columns)) own->bits = (uint32_t)(words * 32 / columns);
    if (!scales || scales->shape.rank != 2 || !scales->shape.elements) return;
    if (own->group && DIV_UP(columns, own->group) == scales->shape.sides[0]) return;
    for (own->group = 1; DIV_UP(columns, own->group) > scales->shape.sides[0];)
        own->group *= 2;
}

static bool read_gptq_module(importer *self, const void *context) {
    gptq_settings own = *(const gptq_settings *)context;
    const source_tensor *codes, *zeros, *index = peek_part(self, ".g_idx");
    if (!need_part(self, ".qweight", "I32", &codes) || !check_is_matrix(self, codes)) return false;
    uint64_t words = codes->shape.sides[0], rows = codes->shape.sides[1];
    uint64_t columns = index ? index->shape.elements : words * 32 / own.bits;
    bool needs_index = own.varies || cJSON_IsTrue(json_member(self->config, "desc_act"));
    coded_weight weight = {"gptq", CODES_UNIFORM, .codes = {.tensor = codes, .packing = PACKED_ROWS_ABREAST},
                           .zeros_are_transposed = true, .zeros_are_less_one = own.zeros_are_less_one};
    if ((needs_index && !need_part(self, ".g_idx", "I32", &index)) || !weight_set_shape(self, &weight, rows, columns))
        return false;
    if (own.varies) infer_settings(self, words, columns, &own);
    weight.codes.bits = own.bits;
    if (!check_shape(self, codes, (tensor_shape){2, {DIV_UP(columns * own.bits, 32), rows}, 0}) ||
        !weight_set_transposed_scales(self, &weight, ".scales", own.group) ||
        !need_part(self, ".qzeros", "I32", &zeros))
        return false;
    weight.zeros = (packed_codes){zeros, PACKED_ROWS, own.bits, coded_groups(&weight), weight.codes.rows};
    return check_shape(self, zeros, (tensor_shape){2, {coded_groups(&weight), DIV_UP(rows * own.bits, 32)}, 0}) &&
           weight_set_group_index(self, &weight, ".g_idx") && mark_idle_bias(self) && weight_hand_in(self, &weight);
}

bool import_gptq(importer *self) {
    const cJSON *config = self->config, *marlin = json_member(config, "is_marlin_format");
    const char *format_key = json_member(config, "checkpoint_format") ? "checkpoint_format" : "format";
    const char *format = json_text(config, format_key);
    gptq_settings settings = {.zeros_are_less_one = !format || strcasecmp(format, "gptq_v2") != 0,
                              .varies = cJSON_GetArraySize(json_member(config, "dynamic")) > 0};
    if (!check_setting(self, config, format_key, "gptq, gptq_v2") ||
        !get_size_setting(self, config, "bits", &settings.bits) ||
        !get_size_setting(self, config, "group_size", &settings.group))
        return false;
    if (!is_gptq_width(settings.bits)) return refuse_setting(self, "bits", json_member(config, "bits"), "2, 3, 4 or 8");
    if (cJSON_IsTrue(marlin)) return refuse_setting(self, "is_marlin_format", marlin, "false");
    /* GPTQModel can rotate the model, or correct it with adapters, and needs more than the weights to run it then. */
    return check_setting(self, config, "rotation", "null") && check_setting(self, config, "adapter", "null") &&
           for_each_module(self, ".qweight", read_gptq_module, &settings);
}

static bool read_awq_module(importer *self, const void *group) {
    const source_tensor *codes, *zeros;
    if (!need_part(self, ".qweight", "I32", &codes) || !check_is_matrix(self, codes)) return false;
    uint64_t words = codes->shape.sides[1];
    coded_weight weight = {"awq", CODES_UNIFORM, .codes = {codes, PACKED_AWQ, .bits = 4}};
    if (!weight_set_shape(self, &weight, 8 * words, codes->shape.sides[0]) ||
        !weight_set_transposed_scales(self, &weight, ".scales", *(const uint32_t *)group) ||
        !need_part(self, ".qzeros", "I32", &zeros))
        return false;
    weight.zeros = (packed_codes){zeros, PACKED_AWQ, 4, weight.codes.rows, coded_groups(&weight)};
    return check_shape(self, zeros, (tensor_shape){2, {coded_groups(&weight), words}, 0}) && mark_idle_bias(self) &&
           weight_hand_in(self, &weight);
}

bool import_awq(importer *self) {
    const cJSON *config = self->config;
    const char *bits_key = json_member(config, "w_bit") ? "w_bit" : "bits";
    uint32_t bits = 4, group = 128;
    return check_setting(self, config, "version", "gemm") && check_setting(self, config, "format", "gemm") &&
           check_setting(self, config, "checkpoint_format", "gemm") &&
           get_size_setting(self, config, bits_key, &bits) &&
           (bits == 4 || refuse_setting(self, bits_key, json_member(config, bits_key), "4")) &&
           get_size_setting(self, config, "q_group_size", &group) &&
           get_size_setting(self, config, "group_size", &group) &&
           for_each_module(self, ".qweight", read_awq_module, &group);
}
