/* Which scheme each tensor gets. To be readable, rules are written here with ' for ". */
#include "format/qfile.h"
#include "quantize/scheme.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#define LAYER_0 "model.layers.0."
#define LAYER_1 "model.layers.1."

static bool pack_folder(const char *folder, const char *rules, qerror *err) {
    char *json = must_format("%s", rules);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    bool ok = pack_with_rules(folder, json, scratch_path("model.qm"), err);
    free(json);
    return ok;
}

static const char *saved(tiny_kind kind) {
    return tiny_model_save(tiny_model_make(kind), scratch_path("%s", tiny_names[kind]), 1);
}

/* `expected` holds pairs of a module and its scheme. */
static void expect_in(const char *folder, const char *rules, const char *const *expected) {
    qerror err;
    assert_ok(pack_folder(folder, rules, &err));
    qfile *file = qfile_open(scratch_path("model.qm"), &err);
    assert_ok(file);
    for (; *expected; expected += 2) {
        char *name = must_format("%s.weight", expected[0]);
        const qtensor *tensor = qfile_find_tensor(file, name);
        assert_that(tensor && strcmp(tensor->scheme, expected[1]) == 0, "%s: %s is %s, not %s", rules, name,
                    tensor ? tensor->scheme : "missing", expected[1]);
        free(name);
    }
    qfile_close(file);
}

#define expect(folder, rules, ...) expect_in(folder, rules, (const char *const[]){__VA_ARGS__, NULL})

TEST(exact_names_then_patterns_in_order_then_the_default) {
    expect(saved(TINY_LLAMA),
           "{'_default': 'int4wo-128-hqq', 'model.layers.*.mlp.down_proj': 'int8wo', '*.1.mlp.*': 'f16',"
           "'re:.*\\\\.(q|k)_proj': {'scheme': 'nf4', 'double_quant': false}, 'model.layers.0.self_attn.k_proj': null,"
           "'model.layers.0.self_attn.o_proj': {'weights': 'qint4', 'activations': 'none'}, 'lm_head': null}",
           LAYER_1 "mlp.down_proj", "int8wo", LAYER_1 "mlp.up_proj", "f16", LAYER_0 "mlp.up_proj", "int4wo-128-hqq",
           LAYER_0 "self_attn.q_proj", "nf4-single", LAYER_0 "self_attn.k_proj", "none", LAYER_0 "self_attn.o_proj",
           "qint4", "lm_head", "none", "model.embed_tokens", "uintx-8-64", "model.norm", "none");
}

TEST(embed_int8wo_reaches_the_embedding) {
    expect(saved(TINY_LLAMA), "{'_default': 'embed-int8wo'}", "model.layers.0.mlp.up_proj", "int8wo",
           "model.embed_tokens", "int8wo-64");
    expect(saved(TINY_LLAMA), "{'model.embed_tokens': 'embed-int8wo'}", "model.layers.0.mlp.up_proj", "none",
           "model.embed_tokens", "int8wo-64");
}

TEST(without_a_default_the_rest_stays_as_it_is) {
    expect(saved(TINY_LLAMA), "{'*.0.*': {'scheme': 'int4wo', 'group_size': 32, 'hqq': true}, '*norm': null}",
           LAYER_0 "mlp.up_proj", "int4wo-32-hqq", LAYER_0 "input_layernorm", "none", LAYER_1 "mlp.up_proj", "none",
           "lm_head", "none");
}

TEST(a_module_answers_to_the_checkpoints_name_and_to_transformers) {
    expect(
        saved(TINY_GPT2),
        "{'_default': 'nf4', 'transformer.h.0.attn.c_attn': 'int8wo', 'h.1.mlp.c_fc.weight': 'bf16', 'lm_head': 'f16'}",
        "h.0.attn.c_attn", "int8wo", "h.1.mlp.c_fc", "bf16", "h.1.mlp.c_proj", "nf4", "wte", "f16", "wpe", "none");
}

TEST(rules_for_a_tied_pair_must_agree) {
    qerror err;
    const char *folder = saved(TINY_TIED_LLAMA);
    expect(folder, "{'lm_head': 'int8wo', 'model.embed_tokens': 'int8wo'}", "model.embed_tokens", "int8wo");
    expect(folder, "{'*': 'nf4', 'lm_head': 'int8wo'}", "model.embed_tokens", "int8wo");
    expect(folder, "{'*embed*': 'f16', '*': 'nf4'}", "model.embed_tokens", "f16");
    assert_fails(pack_folder(folder, "{'lm_head': null, 'model.embed_tokens': 'nf4'}", &err), "tied");
    assert_fails(pack_folder(folder, "{'lm_*': 'f16', 'model.*': 'nf4'}", &err), "conflict");
}

TEST(torchao_configs_are_rules) {
    const char *folder = saved(TINY_LLAMA);
    expect(
        folder,
        "{'quantization_config': {'quant_method': 'torchao', 'modules_to_not_convert': null, 'quant_type': {'default':"
        "{'_type': 'ModuleFqnToConfig', '_version': 1, '_data': {'module_fqn_to_config': {'lm_head': null,"
        "'re:.*up_proj': {'_type': 'Int8WeightOnlyConfig', '_data': {'group_size': null}},"
        "'_default': {'_type': 'Int4WeightOnlyConfig', '_data': {'group_size': 64, 'use_hqq': true}}}}}}}}",
        LAYER_0 "mlp.up_proj", "int8wo", LAYER_0 "mlp.gate_proj", "int4wo-64-hqq", "lm_head", "none");
    expect(folder,
           "{'quant_method': 'torchao', 'quant_type': 'int4_weight_only', 'quant_type_kwargs': {'group_size': 32},"
           "'modules_to_not_convert': ['layers.1', 'q_proj']}",
           LAYER_0 "mlp.up_proj", "int4wo-32", LAYER_1 "mlp.up_proj", "none", LAYER_0 "self_attn.q_proj", "none");
    expect(folder,
           "{'_type': 'AWQConfig', '_data': {'step': 'convert', 'base_config': {'_type': 'Int4WeightOnlyConfig',"
           "'_data': {'group_size': 64}}}}",
           "model.layers.0.mlp.up_proj", "awq-uint4-64", "lm_head", "uintx-8-64");
}

TEST(an_embedding_gets_a_scheme_without_its_awq) {
    expect(saved(TINY_LLAMA), "{'*': {'scheme': 'awq-uint4', 'group_size': 32, 'hqq': true}}", "lm_head",
           "awq-uint4-32-hqq", "model.embed_tokens", "int4wo-32-hqq");
}

TEST(an_unknown_family_is_packed_by_its_names) {
    static const char *const names[] = {"tok_embeddings", "pos_emb", "mlp.gate", "mlp.gate_proj", "lm_head"};
    tiny_model *tiny = tiny_model_from_config("{\"model_type\": \"novel\"}");
    for (size_t i = 0; i < COUNT_OF(names); i++)
        tiny_model_add(tiny, arena_format(&tiny->memory, "m.%s.weight", names[i]), "BF16", shape_of(5, 2048, 0), 0, 1);
    tiny_model_add(tiny, "m.experts.fc1.weight", "BF16", shape_of(3, 20, 40), 0, 1);
    tiny_model_add(tiny, "m.conv.weight", "F32", shape_of(4, 3, 5), 0, 1);
    tiny_model_add(tiny, "m.steps.weight", "I64", shape_of(4, 3, 0), 0, 100);
    const char *folder = tiny_model_save(tiny, scratch_path("novel"), 1);
    expect(folder, "{'_default': 'nf4'}", "m.tok_embeddings", "uintx-6-128", "m.lm_head", "uintx-6-128", "m.pos_emb",
           "none", "m.mlp.gate", "none", "m.mlp.gate_proj", "nf4", "m.experts.fc1", "nf4", "m.conv", "none", "m.steps",
           "none");
    expect(folder, "{'_default': 'int8wo', 'm.conv': 'int8wo'}", "m.conv", "int8wo", "m.lm_head", "uintx-8-64");
}

TEST(mistakes_are_errors_that_suggest_the_nearest_name) {
    static const char *const cases[][2] = {
        {"{'model.layers.0.mlp.dwon_proj': 'nf4'}", "nearest name is \"model.layers.0.mlp.down_proj\""},
        {"{'model.layers.2.mlp.up_proj': null}", "matches no module"},
        {"{'re:q_proj': 'nf4'}", "nearest name is \"model.layers.0.self_attn.q_proj\""},
        {"{'default': 'nf4'}", "nearest name is \"_default\""},
        {"{'*norm': 'nf4'}", "matches no module that can be quantized"},
        {"{'model.norm': 'nf4'}", "always stays"},
        {"{'_default': 'int4wo-100'}", "unknown scheme \"int4wo-100\"; did you mean \"int4wo-128\"?"},
        {"{'_default': 'NF4'}", "did you mean \"nf4\"?"},
        {"{'_default': {'scheme': 'nf4', 'double_qaunt': true}}", "did you mean \"double_quant\"?"},
        {"{'_default': {'scheme': 'nf4', 'hqq': true}}", "not with nf4"},
        {"{'_default': {'scheme': 'int8wo', 'group_size': 48}}", "not 48"},
        {"{'_default': {'scheme': 'nf4', 'scheme': 'f16'}}", "twice"},
        {"{'_default': 4}", "expected a scheme"},
        {"{'lm_head': 'nf4', '*': 'f16', 'lm_head': 'nf4'}", "duplicate key \"lm_head\""},
        {"{'lm_head': 'nf4', 'lm_head.weight': 'f16'}", "name one module"},
        {"{'re:(': 'nf4'}", "not a regular expression"},
        {"{'re:((.*)*)*((.*)*)*\\\\d{9}': 'nf4'}", "too much work"},
        {"{'lm_head': {'weights': 'qfloat8_e5m2', 'activations': 'none'}}", "qfloat8_e5m2"},
        {"{'_default': 'sparse-marlin'}", "sparse-marlin is not implemented: qpack has no sparse schemes"},
        {"{'_default': 'autoquant-sparse'}", "no sparse schemes"},
        {"{'_default': 'int4dq-4'}", "the nearest is int4dq-8"},
        {"{'_default': 'gemlite-32-4-1024'}", "gemlite-32-4-1024 is not implemented"},
        {"{'_default': 'spinquant'}", "name a scheme too"},
        {"{'_default': {'scheme': 'fp6', 'group_size': 64}}", "fp6 has no choice of groups"},
        {"{'_default': 'int8dq', '*.k_proj': 'int8wo'}", "int8dq and int8wo round it differently"},
        {"{'lm_head': {'weights': 'qint8', 'activations': 'qint8'}}", "\"activations\" is \"qint8\""},
        {"{'quant_method': 'awq'}", "of awq"},
        {"{'quant_type': {'default': {'_type': 'MXDynamicConfig'}}}", "MXDynamicConfig"},
        {"{'_type': 'Float8WeightOnlyConfig', '_data': {'weight_dtype': {'_data': 'float8_e5m2'}}}",
         "weight_dtype float8_e5m2"},
    };
    const char *folder = saved(TINY_LLAMA);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        qerror err;
        assert_fails(pack_folder(folder, cases[i][0], &err), cases[i][1]);
    }
}

TEST(each_scheme_has_one_name) {
    static const char *const names[][2] = {{"int4wo", "int4wo-128"},
                                           {"int4wo-hqq", "int4wo-128-hqq"},
                                           {"nf4-64", "nf4"},
                                           {"uintx-4-32", "uintx-4-32"},
                                           {"intx-8-64", "int8wo-64"},
                                           {"fp4-64-single", "fp4-single"},
                                           {"qfloat8", "float8wo"},
                                           {"float8dq-tensor", "float8dq-row"},
                                           {"autoquant", "int8wo"},
                                           {"autoquant-int4", "int4wo-64-hqq"},
                                           {"gemlite-8-None", "int8wo"},
                                           {"gemlite-4-32", "int4wo-32-hqq"},
                                           {"gemlite-32-4-128", "int4wo-128-hqq"},
                                           {"int4wo-64-GPTQ", "gptq-4-64"},
                                           {"spinquant-int8dq", "int8dq-rot"},
                                           {"int8dq_prefill_wo_decode-rot", "int8dq_prefill_wo_decode-rot"},
                                           {"marlin_qqq", "marlin_qqq-128"},
                                           {"int8_dynamic_activation_intx_weight-4-0", "intxdq-4"},
                                           {"int8_dynamic_activation_intx_weight-3-32-true", "intxdq-3-32-asym"},
                                           {"nf4-256-single", "nf4-256-single"},
                                           {"uintx-3-256-hqq", "uintx-3-256-hqq"},
                                           {"awq-uint4", "awq-uint4-128"},
                                           {"codebook", "codebook-4-32"},
                                           {"codebook-rot", "codebook-4-32-rot"},
                                           {"gptq-3", "gptq-3-128"},
                                           {"gptq-codebook-8-256-rot", "gptq-codebook-8-256-rot"},
                                           {"uintx-4-64-hqq-rot", "int4wo-64-hqq-rot"},
                                           {"awq-uint3-64-hqq", "awq-uint3-64-hqq"}};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        qerror err;
        scheme parsed;
        assert_ok(scheme_parse(names[i][0], &parsed, &err));
        assert_string_equal(scheme_name(parsed).text, names[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exact_names_then_patterns_in_order_then_the_default),
        cmocka_unit_test(embed_int8wo_reaches_the_embedding),
        cmocka_unit_test(without_a_default_the_rest_stays_as_it_is),
        cmocka_unit_test(a_module_answers_to_the_checkpoints_name_and_to_transformers),
        cmocka_unit_test(rules_for_a_tied_pair_must_agree),
        cmocka_unit_test(torchao_configs_are_rules),
        cmocka_unit_test(an_embedding_gets_a_scheme_without_its_awq),
        cmocka_unit_test(an_unknown_family_is_packed_by_its_names),
        cmocka_unit_test(mistakes_are_errors_that_suggest_the_nearest_name),
        cmocka_unit_test(each_scheme_has_one_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
