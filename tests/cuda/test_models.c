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
    use_variant(FORWARD, "");
    check_sequences_in_step(cuda_backend_open, pack_tiny(TINY_GPT2, "{}"), 4);
}

TEST(an_int8_cache) {
    use_variant(FORWARD, "");
    check_int8_cache(cuda_backend_open);
}

TEST(damage_is_an_error) {
    use_variant(FORWARD, "");
    check_damage_is_an_error(cuda_backend_open);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(long_prompts_and_then_steps),
        cmocka_unit_test(short_prompts_and_then_steps),
        cmocka_unit_test(sequences_in_step),
        cmocka_unit_test(an_int8_cache),
        cmocka_unit_test(every_family_matches_its_own_code),
        cmocka_unit_test(every_family_runs_quantized),
        cmocka_unit_test(damage_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
