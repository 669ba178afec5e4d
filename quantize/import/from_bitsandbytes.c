/* bitsandbytes' layouts: LLM.int8(), and NF4 and FP4 with their state as JSON or, before release 0.41.2, as a list. */
#include "quantize/import/importer.h"

#include "format/foreign.h"

#include <math.h>
#include <string.h>

#define LARGEST_MEAN 1e30

enum { MAX_STATE_BYTES = 4096 };

/* The endings of a 4-bit module's tensors. */
typedef struct {
    const char *codes, *scales, *table, *second_scales, *map;
} part_names;

typedef struct {
    const cJSON *shape, *type, *run;
    const cJSON *nested_run; /* NULL without double quantization */
    double mean;
} quant_state;

static bool refuse_state(importer *self, const char *expected) {
    return fail(self->err, "the quant_state of %s.weight is damaged or of an unknown kind; expected %s", self->module,
                expected);
}

static bool get_run(importer *self, const cJSON *value, uint32_t *run) {
    if (!json_is_count(value, MAX_MATRIX_SIDE) || value->valuedouble < 1) return refuse_state(self, "a block size");
    *run = (uint32_t)value->valuedouble;
    return true;
}

static bool read_second_level(importer *self, const part_names *names, const quant_state *state, coded_weight *weight) {
    second_level *nested = &weight->nested;
    if (!(fabs(state->mean) <= LARGEST_MEAN)) return refuse_state(self, "a finite offset");
    nested->mean = (float)state->mean;
    return get_run(self, state->nested_run, &nested->run) && need_part(self, names->map, ANY_FLOAT, &nested->map) &&
           check_elements(self, nested->map, NESTED_MAP_ENTRIES) &&
           need_part(self, names->second_scales, ANY_FLOAT, &nested->scales) &&
           check_elements(self, nested->scales, DIV_UP(weight->scales->shape.elements, nested->run));
}

static bool read_4bit(importer *self, const part_names *names, const quant_state *state) {
    const char *type = cJSON_IsString(state->type) ? state->type->valuestring : "";
    if (strcmp(type, "nf4") != 0 && strcmp(type, "fp4") != 0) return refuse_state(self, "the type nf4 or fp4");
    tensor_shape shape;
    if (!shape_from_json(state->shape, &shape, self->err) || shape.rank != 2)
        return refuse_state(self, "the shape of a matrix");
    coded_weight weight = {arena_format(&self->source->strings, "bnb-%s", type), CODES_TABLE,
                           .codes = {.packing = PACKED_HIGH_FIRST, .bits = TABLE_BITS}, .band = 1};
    if (!weight_set_shape(self, &weight, shape.sides[0], shape.sides[1]) || !get_run(self, state->run, &weight.run) ||
        !need_part(self, names->codes, NULL, &weight.codes.tensor))
        return false;
    /* Where blocks run across rows, narrower groups still lie inside both. */
    weight.group = common_divisor(weight.codes.columns, weight.run);
    return check_elements(self, weight.codes.tensor, DIV_UP(shape.elements, 2 * weight.codes.tensor->type->bytes)) &&
           need_part(self, names->table, ANY_FLOAT, &weight.table) &&
           check_elements(self, weight.table, TABLE_ENTRIES) &&
           need_part(self, names->scales, state->nested_run ? "U8" : ANY_FLOAT, &weight.scales) &&
           check_elements(self, weight.scales, DIV_UP(shape.elements, weight.run)) &&
           (!state->nested_run || read_second_level(self, names, state, &weight)) && weight_hand_in(self, &weight);
}

static bool read_with_json_state(importer *self, const char *ending) {
    static const part_names names = {".weight", ".weight.absmax", ".weight.quant_map", ".weight.nested_absmax",
                                     ".weight.nested_quant_map"};
    const source_tensor *part;
    char text[MAX_STATE_BYTES];
    if (!need_part(self, ending, "U8", &part)) return false;
    if (part->bytes > sizeof text) return refuse_state(self, "a short JSON text");
    if (!source_read(part, 0, text, part->bytes, self->err)) return false;
    cJSON *json = json_parse(text, part->bytes, self->err);
    const quant_state state = {json_member(json, "shape"), json_member(json, "quant_type"),
                               json_member(json, "blocksize"), json_member(json, "nested_blocksize"),
                               cJSON_GetNumberValue(json_member(json, "nested_offset"))};
    bool ok = json ? read_4bit(self, &names, &state) : refuse_state(self, "a JSON text");
    cJSON_Delete(json);
    return ok;
}

static bool read_listed_mean(importer *self, double *mean) {
    const source_tensor *part;
    float raw, value;
    if (!need_part(self, ".weight.quant_state.4.0", ANY_FLOAT, &part) || !check_elements(self, part, 1) ||
        !source_read(part, 0, &raw, part->bytes, self->err))
        return false;
    dtype_to_floats(part->type, &raw, 1, &value);
    *mean = value;
    return true;
}

/* [scales, shape, dtype, block size, [mean, [second scales, map, block size, ...]] or None, type, table] */
static bool read_with_listed_state(importer *self, const cJSON *list) {
    const part_names names = {peek_part(self, ".weight") ? ".weight" : ".weight.data", ".weight.quant_state.0",
                              ".weight.quant_state.6", ".weight.quant_state.4.1.0", ".weight.quant_state.4.1.1"};
    const cJSON *nested = cJSON_GetArrayItem(list, 4);
    quant_state state = {cJSON_GetArrayItem(list, 1), cJSON_GetArrayItem(list, 5), cJSON_GetArrayItem(list, 3),
                         .nested_run = cJSON_GetArrayItem(cJSON_GetArrayItem(nested, 1), 2)};
    return (!state.nested_run || read_listed_mean(self, &state.mean)) && read_4bit(self, &names, &state);
}

/* Early releases could save the codes in the order of one GPU's tiles, and said so in a text. */
static bool check_is_row_major(importer *self) {
    const source_tensor *format = take_part(self, ".weight_format");
    const char *text =
        json_text(self->source->descriptions, arena_format(&self->source->strings, "%s.weight_format", self->module));
    bool is_row_major = !text || strcmp(text, "row") == 0;
    return (!format || holds_only_zeros(self, format, &is_row_major)) &&
           (is_row_major || fail(self->err, "%s.weight_format names a tiled layout; expected rows", self->module));
}

static bool read_8bit(importer *self, input_kind inputs) {
    coded_weight weight = {"bnb", .inputs = inputs, .scale_divisor = 127};
    const source_tensor *codes;
    return need_part(self, ".weight", "I8", &codes) && weight_set_byte_codes(self, &weight, codes, 8) &&
           weight_set_scales(self, &weight, ".SCB", 1, 0) && check_is_row_major(self) && weight_hand_in(self, &weight);
}

/* 4-bit codes may pose as any dtype, so it is their companions that give them away. */
static bool read_module(importer *self, const void *inputs) {
    const source_tensor *codes = peek_part(self, ".weight");
    const char *nf4 = ".weight.quant_state.bitsandbytes__nf4", *fp4 = ".weight.quant_state.bitsandbytes__fp4";
    if (self->made[codes - self->source->tensors.items].coded) return true;
    if (peek_part(self, fp4)) return read_with_json_state(self, fp4);
    if (peek_part(self, nf4) || peek_part(self, ".weight.absmax") || codes->type == dtype_named("U8"))
        return read_with_json_state(self, nf4);
    if (codes->type != dtype_named("I8")) return true;
    if (*(const input_kind *)inputs == INPUTS_FLOAT) self->source->omits_activations = true;
    return read_8bit(self, *(const input_kind *)inputs);
}

bool import_bitsandbytes(importer *self) {
    double threshold = OUTLIER_THRESHOLD;
    if (!json_get_number(self->config, "llm_int8_threshold", 0, 1e30, &threshold, self->err))
        return fail_in(self->err, "%s", self->where);
    input_kind inputs = threshold == OUTLIER_THRESHOLD ? INPUTS_INT8_OUTLIERS
                        : threshold == 0               ? INPUTS_INT8
                                                       : INPUTS_FLOAT;
    for (const cJSON *entry = self->source->descriptions->child; entry; entry = entry->next)
        if (enter_module(self, entry->string, ".weight.quant_state") && !read_with_listed_state(self, entry))
            return false;
    return for_each_module(self, ".weight", read_module, &inputs);
}
