/* Every model family through the packer and the CPU, against logits recorded from the family's own code. */
#include "format/export/export.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/reference_backend.h"
#include "tests/support/scratch.h"

#include <math.h>
#include <omp.h>

#define FOR_EACH_FAMILY(name) for (const char *const *(name) = tiny_families; *(name); (name)++)

static bool pack_changed(tiny_model *tiny, const char *rules_json, qerror *err) {
    return pack_with_rules(tiny_model_save(tiny, scratch_path("changed"), 1), rules_json, scratch_path("changed.qm"),
                           err);
}

TEST(each_matches_its_own_code) {
    FOR_EACH_FAMILY(name) {
        const char *path = pack_tiny_family(*name, "{}");
        check_recorded_logits(reference_backend_open, *name, path, TINY_PROMPT_TOKENS, TINY_PROMPT_TOKENS, 24);
        check_recorded_logits(cpu_backend_open, *name, path, TINY_PROMPT_TOKENS, TINY_PROMPT_TOKENS, 24);
        check_recorded_logits(cpu_backend_open, *name, path, 0, TINY_PROMPT_TOKENS, 24);
    }
}

TEST(each_runs_quantized) {
    check_every_family_quantized(cpu_backend_open, 40, 50);
}

/* With every expert chosen, no rounding can send a token another way. */
static float *logits_through_all_experts(const char *name, const char *rules_json, uint32_t tokens) {
    qerror err;
    tiny_model *tiny = tiny_family_make(name);
    cJSON *nested = cJSON_GetObjectItem(tiny->config, "text_config"), *text = nested ? nested : tiny->config;
    const char *key = json_member(text, "moe_topk") ? "moe_topk" : "num_experts_per_tok";
    const char *const counts[] = {"num_experts", "num_local_experts", "moe_num_experts"};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (json_member(text, counts[i]))
            cJSON_ReplaceItemInObject(text, key, cJSON_Duplicate(json_member(text, counts[i]), false));
    assert_ok(pack_changed(tiny, rules_json, &err));
    return tiny_logits(cpu_backend_open, scratch_path("changed.qm"), CACHE_F32, tokens, tokens);
}

/* At 8 bits, rounding is too small to hide a scale that went to the wrong place. */
TEST(awq_keeps_the_function_of_each) {
    enum { TOKENS = 60 };
    FOR_EACH_FAMILY(name) {
        float *truth = logits_through_all_experts(*name, "{}", TOKENS);
        float *got = logits_through_all_experts(*name, "{\"_default\": \"awq-uint8-32\"}", TOKENS);
        float *plain = logits_through_all_experts(*name, "{\"_default\": \"uintx-8-32\"}", TOKENS);
        double kl = mean_kl(truth, got, TOKENS), without = mean_kl(truth, plain, TOKENS);
        assert_that(kl < 2 * without, "%s: KL %g with AWQ, %g without", *name, kl, without);
        free(plain);
        free(truth);
        free(got);
    }
}

static void expect_exported(const tiny_tensor *tensor, const checkpoint *exported) {
    qerror err;
    const source_tensor *found = checkpoint_find(exported, tensor->name);
    assert_that(found && shape_equals(&found->shape, &tensor->shape), "%s is lost or has another shape", tensor->name);
    float *values = must_alloc(found->bytes, 1);
    assert_ok(source_read(found, 0, values, found->bytes, &err));
    assert_that(memcmp(values, tensor->values, found->bytes) == 0, "%s differs", tensor->name);
    free(values);
}

TEST(an_export_undoes_every_rearrangement) {
    FOR_EACH_FAMILY(name) {
        qerror err;
        checkpoint exported;
        qfile *file = qfile_open(pack_tiny_family(*name, "{}"), &err);
        const char *folder = scratch_path("%s-export", *name);
        assert_ok(file && export_as(file, NULL, folder, UINT64_MAX, NULL, &err) &&
                  checkpoint_open(&exported, folder, &err));
        tiny_model *tiny = tiny_family_make(*name);
        for (const tiny_tensor *tensor = tiny->tensors; tensor < tiny->tensors + tiny->count; tensor++) {
            bool is_normalized = text_starts_with(*name, "baichuan2") && strcmp(tensor->name, "lm_head.weight") == 0;
            if (!is_normalized && !text_ends_with(tensor->name, "freq") && !text_ends_with(tensor->name, "freqs"))
                expect_exported(tensor, &exported);
        }
        tiny_model_save(tiny, scratch_path("unused"), 1);
        checkpoint_close(&exported);
        qfile_close(file);
    }
}

static qtensor packed_tensor(const char *path, const char *name, char scheme_text[32]) {
    qerror err;
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    assert_that(qfile_find_tensor(file, name), "no tensor %s", name);
    qtensor tensor = *qfile_find_tensor(file, name);
    snprintf(scheme_text, 32, "%s", tensor.scheme);
    qfile_close(file);
    return tensor;
}

/* Aria's are [expert, input, output]. One output that dwarfs the others must leave theirs their precision. */
TEST(fused_experts_are_quantized_along_their_input) {
    qerror err;
    char scheme_text[32];
    const char *name = "language_model.model.layers.0.mlp.experts.fc1.weight";
    tiny_model *tiny = tiny_family_make("aria");
    tiny_tensor *experts = tiny_model_find(tiny, name);
    for (size_t i = 0; i < experts->shape.elements; i += experts->shape.sides[2])
        experts->values[i] = 64; /* a whole number of any scale that it sets */
    assert_ok(pack_changed(tiny, "{\"_default\": \"int8wo\"}", &err));
    qtensor packed = packed_tensor(scratch_path("changed.qm"), name, scheme_text);
    assert_string_equal(scheme_text, "int8wo");
    assert_true(packed.slices == 12 && packed.layout.rows == 43 && packed.layout.columns == 60);
    assert_that(packed.sqnr_db > 45, "%g dB", packed.sqnr_db);
}

TEST(rules_reach_a_module_by_its_name_in_transformers) {
    static const char *const cases[][4] = {
        {"meta", "model.layers.1.self_attn.k_proj", "layers.1.attention.wk.weight", "layers.1.attention.wq.weight"},
        {"gpt_fast", "*.0.self_attn.v_proj", "layers.0.attention.wqkv.weight", "layers.1.attention.wqkv.weight"},
        {"meta", "lm_head", "output.weight", "tok_embeddings.weight"},
        {"mixtral", "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.block_sparse_moe.experts.4.w3.weight",
         "model.layers.0.block_sparse_moe.experts.4.w2.weight"},
        {"aria", "model.language_model.layers.1.mlp.experts.fc2",
         "language_model.model.layers.1.mlp.experts.fc2.weight", "language_model.model.layers.1.mlp.router.weight"},
        {"aria", "model.multi_modal_projector.*.linear_in", "multi_modal_projector.feed_forward.linear_in.weight",
         "multi_modal_projector.feed_forward.linear_out.weight"},
        {"hunyuan_image", "patch_embed.model.0", "patch_embed.model.0.weight", "timestep_emb.mlp.0.weight"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *rules = must_format("{\"%s\": \"int8wo\"}", cases[i][1]), scheme_text[32];
        const char *path = pack_tiny_family(cases[i][0], rules);
        packed_tensor(path, cases[i][2], scheme_text);
        assert_string_equal(scheme_text, "int8wo");
        packed_tensor(path, cases[i][3], scheme_text);
        assert_string_equal(scheme_text, "none");
        free(rules);
    }
}

TEST(the_other_parts_of_a_multimodal_model_are_idle) {
    FOR_EACH_FAMILY(name) {
        qerror err;
        model packed;
        assert_ok(model_open(&packed, pack_tiny_family(*name, "{}"), &err));
        size_t count, expected = 0;
        const qtensor *tensors = qfile_tensors(packed.file, &count);
        for (const char *const *start = (const char *const[]){"vision", "multi", "time", "patch", NULL}; *start;
             start++)
            for (size_t i = 0; i < count; i++)
                expected +=
                    text_starts_with(tensors[i].name + (text_starts_with(tensors[i].name, "model.") ? 6 : 0), *start);
        assert_int_equal(packed.idle_tensors, expected);
        model_close(&packed);
    }
}

static bool runs_one_token(const char *path) {
    qerror err;
    model packed;
    float logits[TINY_VOCABULARY];
    assert_ok(model_open(&packed, path, &err));
    session *run = session_open(&packed, &(forward_options){cpu_backend_open, .cache = CACHE_F16}, &err);
    bool ok = run && session_feed(run, (int32_t[]){7}, 1, 1, logits, &err);
    session_close(run);
    model_close(&packed);
    return ok;
}

/* Whatever is read is checked, so damage shows which experts were. */
TEST(a_token_reads_its_chosen_experts_and_no_others) {
    char scheme_text[32];
    const char *path = pack_tiny_family("aria", "{\"_default\": \"int4wo\"}");
    qtensor experts = packed_tensor(path, "language_model.model.layers.1.mlp.experts.fc2.weight", scheme_text);
    size_t read = 0;
    for (uint32_t slice = 0; slice < experts.slices; slice++) {
        flip_bit(path, slice_offset(&experts, slice) + 100, 1);
        read += !runs_one_token(path);
        flip_bit(path, slice_offset(&experts, slice) + 100, 1);
    }
    assert_true(experts.slices == 6 && read == 3);
}

TEST(experts_give_the_same_bits_in_any_batch) {
    enum { TOKENS = 50 };
    int usual = omp_get_max_threads();
    const char *path = pack_tiny_family("hunyuan_image", "{\"_default\": \"int4wo-32\", \"*.1.down_proj\": \"nf4\"}");
    float *stepped = tiny_logits(cpu_backend_open, path, CACHE_F16, 0, TOKENS);
    omp_set_num_threads(3);
    float *batched = tiny_logits(cpu_backend_open, path, CACHE_F16, TOKENS, TOKENS);
    omp_set_num_threads(usual);
    assert_memory_equal(stepped, batched, sizeof(float[TOKENS][TINY_VOCABULARY]));
    free(stepped);
    free(batched);
}

TEST(sequences_run_in_step_through_experts_and_past_the_short_context) {
    check_sequences_in_step(cpu_backend_open, pack_tiny_family("qwen3_moe", "{}"), 4);
    check_sequences_in_step(cpu_backend_open, pack_tiny_family("phi3", "{}"), 63);
}

TEST(saved_activations_give_the_same_weights) {
    static const char *const names[] = {"aria", "qwen3_moe", "hunyuan_image", "opt_post_norm"};
    const char *rules = "{\"_default\": \"awq-uint4-32\"}", *saved = scratch_path("inputs.safetensors");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        qerror err;
        const char *folder = tiny_model_save(tiny_family_make(names[i]), scratch_path("%s", names[i]), 1);
        const char *paths[] = {scratch_path("direct.qm"), scratch_path("replayed.qm")};
        assert_ok(pack_with_options(folder, rules, paths[0],
                                    &(pack_options){.save_activations = saved, .calibration_tokens = 100}, &err) &&
                  pack_with_options(folder, rules, paths[1], &(pack_options){.activations = saved}, &err));
        buffer files[] = {read_file(paths[0]), read_file(paths[1])};
        assert_int_equal(files[0].size, files[1].size);
        assert_memory_equal(files[0].data, files[1].data, files[0].size);
        buffer_free(&files[0]);
        buffer_free(&files[1]);
    }
}

TEST(a_config_that_would_give_wrong_text_is_refused) {
    static const char *const cases[][4] = {
        {"baichuan2_13b", "norm_head", "null", "does not tell Baichuan 1 from 2"},
        {"baichuan2_7b", "tie_word_embeddings", "true", "cannot be tied"},
        {"hunyuan_image", "group_limited_greedy", "true", "\"group_limited_greedy\" is not false"},
        {"hunyuan_image", "moe_topk", "[2, 2]", "\"moe_topk\" has no entry for layer 2"},
        {"hunyuan_image", "use_mixed_mlp_moe", "false", "shared_mlp.down_proj.weight has no place"},
        {"mixtral", "num_experts_per_tok", "6", "chooses 6 experts, and layer 0 has 5"},
        {"gemma3_text", "layer_types", "[\"full_attention\", \"chunked_attention\"]", "\"layer_types\" must hold"},
        {"gemma3_text", "use_bidirectional_attention", "true", "use_bidirectional_attention"},
        {"phi3", "partial_rotary_factor", "1", "\"short_factor\" must be a list of 8"},
        {"qwen2", "partial_rotary_factor", "0.5", "partial_rotary_factor"},
        {"opt", "do_layer_norm_before", "false", "final_layer_norm.bias has no place"},
        {"meta", "intermediate_size", "99", "layers.0.feed_forward.w1.weight has the shape [100, 72]"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        qerror err;
        tiny_model *tiny = tiny_family_make(cases[i][0]);
        tiny_model_set(tiny, cases[i][1], cases[i][2]);
        assert_fails(pack_changed(tiny, "{}", &err), cases[i][3]);
    }
    qerror err;
    tiny_model *tiny = tiny_family_make("mixtral");
    tiny_model_remove(tiny, "model.layers.1.block_sparse_moe.experts.3.w3.weight");
    assert_fails(pack_changed(tiny, "{}", &err), "experts.3.w3.weight is missing");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_matches_its_own_code),
        cmocka_unit_test(each_runs_quantized),
        cmocka_unit_test(awq_keeps_the_function_of_each),
        cmocka_unit_test(an_export_undoes_every_rearrangement),
        cmocka_unit_test(fused_experts_are_quantized_along_their_input),
        cmocka_unit_test(rules_reach_a_module_by_its_name_in_transformers),
        cmocka_unit_test(the_other_parts_of_a_multimodal_model_are_idle),
        cmocka_unit_test(a_token_reads_its_chosen_experts_and_no_others),
        cmocka_unit_test(experts_give_the_same_bits_in_any_batch),
        cmocka_unit_test(sequences_run_in_step_through_experts_and_past_the_short_context),
        cmocka_unit_test(saved_activations_give_the_same_weights),
        cmocka_unit_test(a_config_that_would_give_wrong_text_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
