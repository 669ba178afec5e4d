/* Checkpoints that are already quantized: what rules do to them, and what is refused. tests/reference/test_import.py
 * compares their values with the original libraries'. */
#include "common/file.h"
#include "tests/support/check.h"
#include "tests/support/same_tensors.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/tiny_model.h"

#include <math.h>

#define GPTQ "{\"quant_method\": \"gptq\", \"bits\": 4, \"group_size\": 32"
#define BNB "{\"quant_method\": \"bitsandbytes\"}"
#define FP8 "{\"quant_method\": \"fp8\", \"weight_block_size\": [32, 32]}"
#define CT_START "{\"quant_method\": \"compressed-tensors\", "
#define CT(weights) CT_START "\"config_groups\": {\"g\": {\"targets\": [\"Linear\"], \"weights\": {" weights "}}}}"
#define ATTENTION "model.layers.0.self_attn."

static const char *save(tiny_model *tiny) {
    static int serial;
    return tiny_model_save(tiny, scratch_path("model-%d", serial++), 1);
}

static void expect_refusal(const char *folder, const char *rules, const char *cause) {
    qerror err;
    assert_fails(pack_with_rules(folder, rules, scratch_path("refused.qm"), &err), cause);
    assert_false(path_exists(scratch_path("refused.qm")) || path_exists(scratch_path("refused.qm.partial")));
}

typedef struct {
    const char *name, *type;
    uint32_t rows, columns;
    float value; /* of every element; for a float8, its code */
} part;

static tiny_tensor *add_part(tiny_model *tiny, const char *module, part added) {
    const char *name = arena_format(&tiny->memory, "%s.%s", module, added.name);
    return tiny_model_add(tiny, name, added.type, shape_of(added.rows, added.columns, 0), added.value, 0);
}

static tiny_model *unknown_model(const char *quantization) {
    tiny_model *tiny = tiny_model_from_config("{\"model_type\": \"unknown\"}");
    if (quantization) tiny_model_set(tiny, "quantization_config", quantization);
    add_part(tiny, "norm", (part){"weight", "F32", 8, 0, 1});
    return tiny;
}

TEST(a_config_that_is_not_understood_is_named) {
    static const char *const cases[][2] = {
        {"{\"quant_method\": \"aqlm\"}", "\"quant_method\" is \"aqlm\", which is not implemented"},
        {"{\"bits\": 4}", "\"quant_method\" is missing"},
        {"[]", "\"quant_method\" is missing"},
        {GPTQ "}", "says gptq, but no weight is quantized that way"},
        {GPTQ ", \"checkpoint_format\": \"marlin\"}", "\"checkpoint_format\" is \"marlin\""},
        {GPTQ ", \"is_marlin_format\": true}", "\"is_marlin_format\" is true"},
        {GPTQ ", \"rotation\": \"hadamard\"}", "\"rotation\" is \"hadamard\""},
        {"{\"quant_method\": \"gptq\", \"bits\": 5}", "\"bits\" is 5"},
        {"{\"quant_method\": \"gptq\", \"bits\": 4, \"group_size\": 0}", "\"group_size\" must be"},
        {"{\"quant_method\": \"awq\", \"version\": \"gemv\"}", "\"version\" is \"gemv\""},
        {"{\"quant_method\": \"awq\", \"bits\": 8}", "\"bits\" is 8"},
        {"{\"quant_method\": \"fp8\", \"fmt\": \"e5m2\"}", "\"fmt\" is \"e5m2\""},
        {"{\"quant_method\": \"fp8\", \"weight_block_size\": [0, 1]}", "\"weight_block_size\" is [0,1]"},
        {"{\"quant_method\": \"quanto\"}", "quantization_map.json is missing"},
        {CT_START "\"format\": \"nvfp4-pack-quantized\"}", "\"format\" is \"nvfp4-pack-quantized\""},
        {CT_START "\"sparsity_config\": {\"format\": \"sparse-24-bitmask\"}}", "\"sparse-24-bitmask\""},
        {CT_START "\"transform_config\": {\"config_groups\": {}}}", "\"transform_config\""},
        {CT("\"strategy\": \"tensor_group\""), "\"strategy\" is \"tensor_group\""},
        {CT("\"type\": \"float\", \"num_bits\": 4"), "\"num_bits\" is 4"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(save(unknown_model(cases[i][0])), "{}", cases[i][1]);
}

/* Each is one sound module, "fc". */
static const struct {
    const char *quantization, *quanto_map;
    part parts[4];
} modules[] = {
    {GPTQ ", \"desc_act\": true}", .parts = {{"qweight", "I32", 4, 8, 1},
                                             {"scales", "F16", 1, 8, 1},
                                             {"qzeros", "I32", 1, 1, 1},
                                             {"g_idx", "I32", 32, 0, 0}}},
    {"{\"quant_method\": \"awq\", \"group_size\": 32}",
     .parts = {{"qweight", "I32", 64, 1, 1}, {"scales", "F16", 2, 8, 1}, {"qzeros", "I32", 2, 1, 1}}},
    {BNB, .parts = {{"weight", "I8", 8, 32, 1}, {"SCB", "F32", 8, 0, 1}}},
    {FP8, .parts = {{"weight", "F8_E4M3", 40, 40, 1}, {"weight_scale_inv", "F32", 2, 2, 1}}},
    {CT("\"num_bits\": 4, \"group_size\": 32, \"symmetric\": false"), .parts = {{"weight_packed", "I32", 64, 8, 1},
                                                                                {"weight_scale", "BF16", 64, 2, 1},
                                                                                {"weight_zero_point", "I32", 8, 2, 1},
                                                                                {"weight_shape", "I64", 2, 0, 64}}},
    {CT("\"group_size\": 32, \"actorder\": \"group\""),
     .parts = {{"weight", "I8", 8, 32, 1}, {"weight_scale", "F16", 8, 1, 1}, {"weight_g_idx", "I32", 32, 0, 0}}},
    {NULL,
     "{\"fc\": {\"weights\": \"qint4\", \"activations\": \"none\"}}",
     {{"weight._data._data", "U8", 4, 40, 1}, {"weight._scale", "F32", 8, 1, 1}, {"weight._shift", "F32", 8, 1, 1}}},
};

typedef enum { SOUND, MISSING, MISSHAPEN, MISTYPED, NOT_A_NUMBER, UNEXPLAINED } flaw;

static const char *save_module(size_t which, size_t flawed_part, flaw kind) {
    tiny_model *tiny = unknown_model(kind == UNEXPLAINED ? NULL : modules[which].quantization);
    for (size_t i = 0; i < COUNT_OF(modules->parts) && modules[which].parts[i].name; i++) {
        part added = modules[which].parts[i];
        flaw own = i == flawed_part ? kind : SOUND;
        if (own == MISSHAPEN) added.rows++;
        if (own == MISTYPED) added.type = "U16";
        if (own == NOT_A_NUMBER) added.value = NAN;
        if (own != MISSING) add_part(tiny, "fc", added);
    }
    const char *folder = save(tiny);
    if (modules[which].quanto_map && kind != UNEXPLAINED)
        write_text(scratch_path("%s/quantization_map.json", strrchr(folder, '/') + 1), modules[which].quanto_map);
    return folder;
}

TEST(a_part_that_is_missing_or_wrong_is_named) {
    for (size_t which = 0; which < COUNT_OF(modules); which++) {
        qerror err;
        assert_ok(pack_with_rules(save_module(which, 0, SOUND), "{}", scratch_path("sound.qm"), &err));
        expect_refusal(save_module(which, 0, UNEXPLAINED), "{}",
                       modules[which].quanto_map ? "quantization_map.json is missing"
                                                 : "looks quantized, but no config");
        expect_refusal(save_module(which, 0, MISSING), "{}", "fc.");
        for (size_t i = 1; i < COUNT_OF(modules->parts) && modules[which].parts[i].name; i++) {
            const part *flawed = &modules[which].parts[i];
            char *missing = must_format("the tensor fc.%s is missing", flawed->name);
            expect_refusal(save_module(which, i, MISSING), "{}", missing);
            expect_refusal(save_module(which, i, MISSHAPEN), "{}", "its quantization implies");
            expect_refusal(save_module(which, i, MISTYPED), "{}", "is U16; expected");
            if (dtype_named(flawed->type)->is_float)
                expect_refusal(save_module(which, i, NOT_A_NUMBER), "{}", "holds a NaN");
            free(missing);
        }
    }
}

static const char *save_parts(const char *quantization, part codes, part scales) {
    tiny_model *tiny = unknown_model(quantization);
    add_part(tiny, "fc", codes);
    add_part(tiny, "fc", scales);
    return save(tiny);
}

TEST(codes_that_mean_nothing_are_refused) {
    expect_refusal(save_parts(FP8, (part){"weight", "F8_E4M3", 8, 8, 255}, (part){"weight_scale_inv", "F32", 1, 1, 1}),
                   "{}", "fc.weight holds a NaN");
    expect_refusal(
        save_parts(CT("\"num_bits\": 4"), (part){"weight", "I8", 8, 8, -9}, (part){"weight_scale", "F32", 1, 0, 1}),
        "{}", "fc.weight holds a code with more bits");
    expect_refusal(save_parts(BNB, (part){"weight", "U8", 32, 1, 1}, (part){"weight.absmax", "F32", 1, 0, 1}), "{}",
                   "fc.weight.quant_state.bitsandbytes__nf4 is missing");
}

TEST(what_cannot_be_kept_names_the_rule_that_requantizes_it) {
    const char *folder = save_parts(CT("\"group_size\": 16"), (part){"weight", "I8", 8, 32, -3},
                                    (part){"weight_scale", "F32", 8, 2, 0.5F});
    expect_refusal(folder, "{\"_default\": \"bf16\"}", "16 columns are no multiple of 32; a rule such as {\"fc\": ");
    qerror err;
    assert_ok(pack_with_rules(folder, "{\"fc\": \"bf16\"}", scratch_path("cast.qm"), &err));
    run(0, "qinfo cast.qm");
    assert_contains(out.data, "Every weight is stored exactly");
}

/* Its attention is quantized by GPTQ, in groups that take the columns in turns, and has biases of zeros. */
static tiny_model *gptq_llama(void) {
    tiny_model *tiny = tiny_model_make(TINY_TIED_LLAMA);
    tiny_model_set(tiny, "quantization_config", GPTQ "}");
    for (const char *letter = "qkv"; *letter; letter++) {
        const char *module = arena_format(&tiny->memory, ATTENTION "%c_proj", *letter);
        const char *name = arena_format(&tiny->memory, "%s.weight", module);
        const uint64_t *sides = tiny_model_find(tiny, name)->shape.sides;
        uint32_t rows = (uint32_t)sides[0], columns = (uint32_t)sides[1], groups = DIV_UP(columns, 32);
        tiny_model_remove(tiny, name);
        tiny_model_add(tiny, arena_format(&tiny->memory, "%s.qweight", module), "I32",
                       shape_of(DIV_UP(columns, 8), rows, 0), 0, 1e9F);
        add_part(tiny, module, (part){"scales", "F16", groups, rows, 0.02F});
        add_part(tiny, module, (part){"qzeros", "I32", groups, DIV_UP(rows, 8), (float)0x77777700});
        add_part(tiny, module, (part){"bias", "F16", rows, 0, 0});
        float *index = add_part(tiny, module, (part){"g_idx", "I32", columns, 0, 0})->values;
        for (uint32_t column = 0; column < columns; column++)
            index[column * 11 % columns] = floorf((float)column / 32);
    }
    return tiny;
}

static const char *scheme_of(const char *name) {
    const cJSON *tensor;
    cJSON_ArrayForEach(tensor, json_member(result, "tensors")) {
        if (strcmp(json_text(tensor, "name"), name) == 0) return json_text(tensor, "scheme");
    }
    return "";
}

TEST(only_a_rule_that_names_a_layer_requantizes_it) {
    static const char *const kept = "kept:gptq-4-32-actorder";
    add_byte_tokenizer(tiny_model_save(gptq_llama(), scratch_path("gptq"), 2));
    run(0, "qpack gptq kept.qm --json");
    assert_contains(errors.data, "already quantized (gptq), and 3 of its 3");
    assert_string_equal(scheme_of(ATTENTION "q_proj.weight"), kept);
    assert_string_equal(scheme_of(ATTENTION "o_proj.weight"), "none");
    run(0, "qrun kept.qm --raw -p abc -n 4 --temperature 0 --json");
    assert_int_equal(cJSON_GetArraySize(json_member(result, "tokens")), 4);

    static const char *const defaults[] = {"-q int8wo", "--bits 6 --calib-tokens 64", "--min-sqnr 20 --calib-tokens 64",
                                           "-q gptq-4 --calib-tokens 64"};
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        run(0, "qpack gptq default.qm --json %s", defaults[i]);
        assert_contains(errors.data, "reach only the layers in floats");
        assert_string_equal(scheme_of(ATTENTION "q_proj.weight"), kept);
        assert_string_not_equal(scheme_of(ATTENTION "o_proj.weight"), "none");
    }
    run(0, "echo '{\"*_proj\": \"int8wo\"}' | qpack gptq named.qm --json --map /dev/stdin");
    assert_string_equal(scheme_of(ATTENTION "q_proj.weight"), "int8wo");
}

/* Were AWQ's scales for o_proj folded into the kept v_proj, they would be lost. */
TEST(calibration_and_evaluation_work_beside_kept_codes) {
    add_byte_tokenizer(tiny_model_save(gptq_llama(), scratch_path("beside"), 1));
    run(0, "seq 200 >text && qpack beside awq.qm --json -q awq-uint8-32 --calib text --eval text");
    assert_true(cJSON_GetNumberValue(json_member(json_member(result, "evaluation"), "mean_kl")) < 0.002);
}

TEST(a_stack_must_agree_in_its_order_of_columns) {
    expect_refusal(save(gptq_llama()), "{\"*q_proj\": \"int8wo\"}", "k_proj.weight read one input, but act-order");
    tiny_model *tiny = gptq_llama();
    float *index = tiny_model_find(tiny, ATTENTION "v_proj.g_idx")->values;
    index[0] = 1;
    expect_refusal(save(tiny), "{}", "v_proj.g_idx makes groups of unequal size");

    tiny = gptq_llama();
    tiny_tensor *swapped = tiny_model_find(tiny, ATTENTION "v_proj.g_idx");
    swapped->values[0] = 1;
    swapped->values[(size_t)32 * 11 % swapped->shape.elements] = 0;
    expect_refusal(save(tiny), "{}", "v_proj.weight read one input, but act-order");

    tiny = gptq_llama();
    tiny_model_find(tiny, ATTENTION "v_proj.g_idx")->values[5] = -1;
    expect_refusal(save(tiny), "{}", "v_proj.g_idx names the group -1");
}

TEST(a_pickled_subclass_is_read_and_any_damage_to_it_is_survived) {
    checkpoint source;
    qerror err;
    assert_ok(checkpoint_open(&source, "tests/data/torch/torchao.pt", &err));
    expect_same_tensors(&source, "tests/data/torch/torchao.safetensors");
    checkpoint_close(&source);

    buffer file = read_file("tests/data/torch/torchao.pt");
    const char *path = write_file(scratch_path("damaged/torchao.pt"), file.data, file.size);
    size_t refusals = 0;
    for (size_t byte = 0; byte < file.size; byte++) {
        float value;
        flip_bit(path, byte, (unsigned)byte % 3);
        refusals +=
            !checkpoint_open(&source, path, &err) ||
            !source_read(source.tensors.items, 0, &value, MIN_OF(sizeof value, source.tensors.items->bytes), &err);
        checkpoint_close(&source);
        flip_bit(path, byte, (unsigned)byte % 3);
    }
    assert_true(refusals > 100);
    buffer_free(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_config_that_is_not_understood_is_named),
        cmocka_unit_test(a_part_that_is_missing_or_wrong_is_named),
        cmocka_unit_test(codes_that_mean_nothing_are_refused),
        cmocka_unit_test(what_cannot_be_kept_names_the_rule_that_requantizes_it),
        cmocka_unit_test(only_a_rule_that_names_a_layer_requantizes_it),
        cmocka_unit_test(calibration_and_evaluation_work_beside_kept_codes),
        cmocka_unit_test(a_stack_must_agree_in_its_order_of_columns),
        cmocka_unit_test(a_pickled_subclass_is_read_and_any_damage_to_it_is_survived),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
