/* Whole tiny models against the scalar reference, on the stand-in and, from the bundle, on a GPU. */
#include "tests/cuda/variant.h"
#include "tests/support/model_checks.h"

TEST(long_prompts_and_then_steps) {
    use_variant(FORWARD, "blas_tokens=16");
    check_every_tiny_model(cuda_backend_open, 33, 35);
}

TEST(short_prompts_and_then_steps) {
    use_variant(REVERSED, "");
    check_every_tiny_model(cuda_backend_open, 5, 7);
}

TEST(every_family_matches_its_own_code) {
    use_variant(FORWARD, "blas_tokens=16");
    for (const char *const *name = tiny_families; *name; name++)
        check_recorded_logits(cuda_backend_open, *name, pack_tiny_family(*name, "{}"), 105, 106, 16);
}

TEST(every_family_runs_quantized) {
    use_variant(REVERSED, "");
    check_every_family_quantized(cuda_backend_open, 3, 4);
}

TEST(sequences_in_step) {
    use_variant(OVERLAPPING, "");
    check_sequences_in_step(cuda_backend_open, pack_tiny(TINY_GPT2, "{}"), 4);
}

TEST(an_int8_cache) {
    use_variant(FORWARD, "");
    check_int8_cache(cuda_backend_open);
}

TEST(rounded_inputs) {
    use_variant(OVERLAPPING, "blas_tokens=5");
    check_rounded_inputs(cuda_backend_open);
}

static void check_same_bits(const char *path, cache_kind cache, uint32_t prefill, uint32_t count) {
    use_variant(FORWARD, "unrecorded=1,blas_tokens=4");
    float *plain = tiny_logits(cuda_backend_open, path, cache, prefill, count);
    use_variant(OVERLAPPING, "blas_tokens=4");
    float *fast = tiny_logits(cuda_backend_open, path, cache, prefill, count);
    assert_memory_equal(plain, fast, count * sizeof(float[TINY_VOCABULARY]));
#ifdef CUDA_STANDIN
    assert_true(standin_seen.replays > 0);
#endif
    free(plain);
    free(fast);
}

TEST(graphs_and_overlap_change_no_bit) {
    check_same_bits(pack_tiny(TINY_LLAMA, "{\"_default\": \"int4wo\"}"), CACHE_F16, 4, 8);
    check_same_bits(pack_tiny_family("gemma2", "{}"), CACHE_INT8, 2, 5);
    check_same_bits(pack_tiny_family("qwen3_moe", "{\"_default\": \"nf4\"}"), CACHE_F16, 2, 6);
}

TEST(a_model_runs_with_some_layers_on_the_gpu) {
    use_variant(FORWARD, "");
    for (uint32_t layers = 1; layers <= 2; layers++)
        check_offloaded_layers(cuda_backend_open, layers);
}

TEST(damage_is_an_error) {
    use_variant(FORWARD, "");
    check_damage_is_an_error(cuda_backend_open);
}

/* An argument, such as "*steps", chooses among the tests. */
int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(long_prompts_and_then_steps),
        cmocka_unit_test(short_prompts_and_then_steps),
        cmocka_unit_test(sequences_in_step),
        cmocka_unit_test(an_int8_cache),
        cmocka_unit_test(rounded_inputs),
        cmocka_unit_test(every_family_matches_its_own_code),
        cmocka_unit_test(every_family_runs_quantized),
        cmocka_unit_test(graphs_and_overlap_change_no_bit),
        cmocka_unit_test(a_model_runs_with_some_layers_on_the_gpu),
        cmocka_unit_test(damage_is_an_error),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
