/* The CPU back end against the scalar reference, on every instruction set: those of this CPU, and AVX-512 emulated. */
#include "runtime/cpu/isa.h"
#include "tests/support/backend_checks.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/scratch.h"

#include <math.h>
#include <omp.h>

extern const cpu_kernels emulated_avx512_kernels;

static const cpu_kernels *kernels;
static const uint32_t token_counts[] = {1, 2, 3, 29, 0};

static backend *open_cpu(const backend_config *config, qerror *err) {
    return cpu_backend_open_with(kernels, config, err);
}

TEST(every_encoding_multiplies) {
    check_every_encoding(open_cpu, token_counts);
}

TEST(norms_biases_and_activations_fuse) {
    check_every_fusion(open_cpu, token_counts);
}

TEST(nan_is_not_lost) {
    check_nan_is_not_lost(open_cpu, token_counts);
}

TEST(attention) {
    check_every_attention(open_cpu);
}

TEST(embedding) {
    check_every_embedding(open_cpu);
}

TEST(whole_models) {
    check_every_tiny_model(open_cpu, 70, 90);
}

TEST(sequences_in_step) {
    check_sequences_in_step(open_cpu);
}

TEST(softmax_sums_match_double_precision) {
    static const size_t counts[] = {1, 7, 256, 301, 50257};
    random_state random = {3};
    for (const size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
        float *own = must_alloc(2 * *count, sizeof *own), *other = own + *count;
        for (size_t i = 0; i < *count; i++) {
            own[i] = i ? -115 + 3 * random_normal(&random) : -100;
            other[i] = own[i] + 50 + (i ? 0.1F * random_normal(&random) : 0);
        }
        double weight = 0, gap = 0;
        for (size_t i = 0; i < *count; i++) {
            weight += exp(own[i] + 100.0);
            gap += exp(own[i] + 100.0) * ((own[i] + 100.0) - (other[i] + 50.0));
        }
        softmax_sums got = kernels->math.sum_softmax((peaked_logits){own, -100}, (peaked_logits){other, -50}, *count);
        assert_true(fabs(got.weight / weight - 1) < 1e-6 && fabs(got.gap - gap) < 1e-6);
        free(own);
    }
}

TEST(damaged_weights_are_an_error) {
    check_damage_is_an_error(open_cpu);
}

TEST(quantized_logits_depend_on_neither_batch_nor_threads) {
    qerror err;
    const char *folder = tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("llama"), 1);
    assert_ok(
        pack_with_rules(folder, "{\"_default\": \"int4wo-32\", \"*.up_proj\": \"nf4\"}", scratch_path("m.qm"), &err));
    int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    float *stepped = tiny_logits(open_cpu, scratch_path("m.qm"), CACHE_F16, 0, 80);
    omp_set_num_threads(3);
    float *batched = tiny_logits(open_cpu, scratch_path("m.qm"), CACHE_F16, 80, 80);
    omp_set_num_threads(threads);
    assert_memory_equal(stepped, batched, 80 * TINY_VOCABULARY * sizeof(float));
    free(stepped);
    free(batched);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_encoding_multiplies),
        cmocka_unit_test(norms_biases_and_activations_fuse),
        cmocka_unit_test(nan_is_not_lost),
        cmocka_unit_test(attention),
        cmocka_unit_test(embedding),
        cmocka_unit_test(whole_models),
        cmocka_unit_test(sequences_in_step),
        cmocka_unit_test(softmax_sums_match_double_precision),
        cmocka_unit_test(damaged_weights_are_an_error),
        cmocka_unit_test(quantized_logits_depend_on_neither_batch_nor_threads),
    };
    const cpu_kernels *sets[MAX_KERNEL_SETS + 1];
    size_t count = cpu_kernel_sets(sets);
    sets[count++] = &emulated_avx512_kernels;
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        kernels = sets[i];
        failures += cmocka_run_group_tests_name(kernels->math.name, tests, NULL, NULL);
    }
    return failures != 0;
}
