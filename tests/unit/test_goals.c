/* --size, --bits, --min-sqnr, --rotate and qinfo --html, as a shell sees them. */
#include "common/file.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"

#include <math.h>

#define QUICKLY " --calib-tokens 320 --json"
#define LAYER_0 "model.layers.0."

static int make_models(void **) {
    add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("llama"), 1));
    tiny_model *unknown = tiny_model_make(TINY_LLAMA);
    tiny_model_set(unknown, "model_type", "\"other\"");
    tiny_model_set(unknown, "architectures", "[]");
    tiny_model_save(unknown, scratch_path("unknown"), 1);
    run(0, "qpack llama floats.qm -q none && seq 500 > text.txt");
    return 0;
}

static const char *scheme_of(const char *module_name) {
    return json_text(json_member(result, "quantization_map"), module_name);
}

static double kl_of(const char *name) {
    float *truth = tiny_logits(cpu_backend_open, scratch_path("floats.qm"), CACHE_F32, 100, 100);
    float *logits = tiny_logits(cpu_backend_open, scratch_path("%s", name), CACHE_F32, 100, 100);
    double kl = mean_kl(truth, logits, 100);
    free(truth);
    free(logits);
    return kl;
}

static long smallest_size(const char *folder) {
    run(1, "qpack %s x.qm --size 1K", folder);
    assert_contains(errors.data, "the smallest possible is ");
    return strtol(strstr(errors.data, "possible is ") + strlen("possible is "), NULL, 10);
}

TEST(a_file_fills_its_size_and_never_exceeds_it) {
    long least = smallest_size("llama");
    run(1, "qpack llama x.qm --size %ld", least - 1);
    assert_false(path_exists(scratch_path("x.qm")));
    double kl = INFINITY;
    for (long size = least; size < 2 * least; size += least / 4) {
        run(0, "qpack llama x.qm --size %ld --calib text.txt --eval text.txt" QUICKLY, size);
        double bytes = number("file_bytes");
        assert_that(bytes <= (double)size && bytes > (double)size - 4000, "%.0f bytes for %ld", bytes, size);
        assert_true(kl_of("x.qm") < kl);
        kl = kl_of("x.qm");
    }
    run(0, "qpack llama x.qm --size 1.5gb" QUICKLY);
    assert_string_equal(scheme_of("lm_head"), "gptq-codebook-8-128-rot");
}

TEST(every_family_fits_its_smallest_size_and_its_bits) {
    for (const char *const *name = tiny_families; *name; name++) {
        tiny_model_save(tiny_family_make(*name), scratch_path("%s", *name), 1);
        long size = smallest_size(*name) * 5 / 4;
        run(0, "qpack %s x.qm --size %ld --calib-tokens 100 --json", *name, size);
        assert_that(number("file_bytes") <= (double)size, "%s", *name);
    }
    run(0, "qpack qwen3_moe x.qm --bits 7.5" QUICKLY);
    assert_true(number("bits_per_weight") <= 7.5 && number("bits_per_weight") > 7.4);
    expect_one_message(1, "qpack llama x.qm --bits 2", "the smallest possible is 3.");
}

TEST(the_map_repeats_a_search_and_threads_do_not_change_it) {
    run(0, "qpack llama x.qm --bits 6 -t 1" QUICKLY " && qpack llama y.qm --bits 6 -t 3" QUICKLY " && cmp x.qm y.qm");
    run(0, "qinfo x.qm --map > map.json && qpack llama y.qm --map map.json" QUICKLY " && cmp x.qm y.qm");
}

TEST(a_search_adds_the_models_own_text_to_the_users) {
    write_text(scratch_path("short.txt"), "Twenty letters long.");
    run(0, "qpack llama x.qm -q gptq-4 --calib short.txt" QUICKLY);
    double of_text = json_member(json_member(result, "calibration"), "tokens")->valuedouble;
    run(0, "qpack llama x.qm --bits 6 --calib short.txt" QUICKLY);
    assert_true(json_member(json_member(result, "calibration"), "tokens")->valuedouble == of_text + TINY_CONTEXT);
}

TEST(rules_win_over_a_search) {
    write_text(scratch_path("rules.json"),
               "{\"*.0.*k_proj\": null, \"*.1.*down_proj\": \"awq-uint4\", \"lm_head\": \"nf4\"}");
    run(0, "qpack llama x.qm --bits 6.5 --map rules.json" QUICKLY);
    assert_true(number("bits_per_weight") <= 6.5);
    assert_string_equal(scheme_of(LAYER_0 "self_attn.k_proj"), "none");
    assert_string_equal(scheme_of("model.layers.1.mlp.down_proj"), "awq-uint4-128");
    assert_string_equal(scheme_of("lm_head"), "nf4");
    assert_true(text_ends_with(scheme_of(LAYER_0 "self_attn.q_proj"), "-128")); /* it shares the keys' input */
    assert_true(text_ends_with(scheme_of(LAYER_0 "mlp.up_proj"), "-128-rot"));
    expect_one_message(1, "qpack llama x.qm --min-sqnr 20 --map rules.json", "AWQ rescales other layers");
    write_text(scratch_path("rules.json"), "{\"_default\": \"int8wo\"}");
    expect_one_message(1, "qpack llama x.qm --bits 5 --map rules.json", "the smallest possible is");
}

TEST(a_model_that_cannot_run_still_gets_its_size) {
    run(0, "qpack unknown x.qm --bits 6 --json");
    assert_true(number("bits_per_weight") <= 6 && number("bits_per_weight") > 5.9);
    assert_true(text_starts_with(scheme_of(LAYER_0 "mlp.up_proj"), "codebook-"));
    assert_contains(errors.data, "all layers count alike");
    expect_one_message(1, "qpack unknown x.qm --bits 6 --calib text.txt", "--activations");
    run(0, "qpack llama x.qm --calib text.txt --save-activations inputs.safetensors");
    run(0, "qpack unknown x.qm --bits 6 --activations inputs.safetensors --json");
    assert_true(text_starts_with(scheme_of(LAYER_0 "mlp.up_proj"), "gptq-codebook-"));
}

TEST(a_dry_run_guesses_and_writes_nothing) {
    run(0, "qpack llama dry.qm --size 100K --dry-run --json");
    assert_true(number("file_bytes") <= 1e5 && number("file_bytes") > 0.96e5);
    run(0, "qpack llama dry.qm --min-sqnr 25 --dry-run --json");
    assert_string_equal(scheme_of(LAYER_0 "mlp.up_proj"), "codebook-5-128");
    assert_false(path_exists(scratch_path("dry.qm")));
}

static double least_sqnr(void) {
    double least = INFINITY;
    const cJSON *tensor;
    cJSON_ArrayForEach(tensor, json_member(result, "tensors")) {
        if (json_member(tensor, "sqnr_db")) least = fmin(least, json_member(tensor, "sqnr_db")->valuedouble);
    }
    return least;
}

TEST(each_layer_holds_its_sqnr_with_the_smallest_scheme) {
    for (int db = 12; db < 45; db += 8) {
        run(0, "qpack llama x.qm --min-sqnr %d --json %s", db, db % 16 == 4 ? "--rotate" : "");
        assert_that(least_sqnr() >= db, "%g dB for %d", least_sqnr(), db);
    }
    run(0, "qpack llama x.qm --min-sqnr 23 --json");
    assert_string_equal(scheme_of(LAYER_0 "mlp.up_proj"), "codebook-4-64");
    write_text(scratch_path("rules.json"), "{\"*.0.mlp.up_proj\": \"codebook-4-128\"}");
    run(0, "qpack llama x.qm --map rules.json --json");
    assert_true(least_sqnr() < 23);
    run(0, "qpack llama x.qm --min-sqnr 90 --rotate --json");
    assert_true(isinf(least_sqnr()));

    run(0, "qpack llama x.qm --min-sqnr 22 --calib text.txt --json");
    const cJSON *found = json_member(json_member(result, "calibration"), "output_sqnr_db"), *db;
    assert_int_equal(cJSON_GetArraySize(found), 2 * 7 + 1);
    cJSON_ArrayForEach(db, found) {
        assert_true(db->valuedouble >= 22);
    }
}

TEST(rotation_reaches_what_it_can_and_is_undone_by_the_runtime) {
    run(0, "qpack llama x.qm -q int8wo --rotate --json");
    assert_string_equal(scheme_of(LAYER_0 "mlp.down_proj"), "int8wo-rot");
    assert_true(kl_of("x.qm") < 1e-3);
    run(0, "qpack llama x.qm -q bf16 --rotate");
    assert_contains(errors.data, "--rotate has no effect");
    write_text(scratch_path("rules.json"), "{\"*.q_proj\": {\"scheme\": \"nf4\", \"rotate\": true}}");
    expect_one_message(1, "qpack llama x.qm --map rules.json", "both or neither");
    expect_one_message(2, "qpack llama x.qm -q awq-uint4-rot", "rotation does not go with awq-uint4-128");
}

TEST(goals_that_make_no_sense_are_wrong_usage) {
    expect_one_message(2, "qpack llama x.qm --size 4GiB", "powers of ten");
    expect_one_message(2, "qpack llama x.qm --size -5M", "--size takes");
    expect_one_message(2, "qpack llama x.qm --size nan", "--size takes");
    expect_one_message(2, "qpack llama x.qm --size 1G --bits 4", "give one of them");
    expect_one_message(2, "qpack llama x.qm --min-sqnr 20 -q nf4", "give one of them");
    expect_one_message(2, "qinfo floats.qm --html x.html --json", "does not go with --html");
}

TEST(a_page_maps_the_layers_and_keeps_names_as_text) {
    tiny_model *tiny = tiny_family_make("mixtral");
    tiny_model_set(tiny, "model_type", "\"<b>&\"");
    tiny_model_set(tiny, "architectures", "[]");
    tiny_model_add(tiny, "<i>.7.\"><script>\033.weight", "F32", shape_of(4, 32, 0), 0, 1);
    tiny_model_save(tiny, scratch_path("marked"), 1);
    run(0, "qpack marked x.qm && qinfo x.qm --html x.html && qinfo x.qm --html x.html");
    buffer page = read_file(scratch_path("x.html"));
    assert_contains(page.data, "<th>block_sparse_moe.<br>experts.<br>*.<br>w2<");
    assert_contains(page.data, "5 tensors; the worst is model.layers.1.block_sparse_moe.experts.");
    assert_contains(page.data, "&#60;i&#62;.7.&#34;&#62;&#60;script&#62;\\x1b");
    assert_false(strstr(page.data, "<script") || strstr(page.data, "<b>") || strstr(page.data, "<i>") ||
                 strstr(page.data, "http"));
    buffer_free(&page);
    expect_one_message(1, "qinfo x.qm --html x.qm", "would overwrite the input");
    run(0, "qinfo x.qm --verify");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_fills_its_size_and_never_exceeds_it),
        cmocka_unit_test(every_family_fits_its_smallest_size_and_its_bits),
        cmocka_unit_test(the_map_repeats_a_search_and_threads_do_not_change_it),
        cmocka_unit_test(a_search_adds_the_models_own_text_to_the_users),
        cmocka_unit_test(rules_win_over_a_search),
        cmocka_unit_test(a_model_that_cannot_run_still_gets_its_size),
        cmocka_unit_test(a_dry_run_guesses_and_writes_nothing),
        cmocka_unit_test(each_layer_holds_its_sqnr_with_the_smallest_scheme),
        cmocka_unit_test(rotation_reaches_what_it_can_and_is_undone_by_the_runtime),
        cmocka_unit_test(goals_that_make_no_sense_are_wrong_usage),
        cmocka_unit_test(a_page_maps_the_layers_and_keeps_names_as_text),
    };
    return cmocka_run_group_tests(tests, make_models, NULL);
}
