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
static const uint32_t token_counts[] = {1, 2, 3, 6, 29, 0};

static backend *open_cpu(const backend_config *config, qerror *err) {
    return cpu_backend_open_with(kernels, config, err);
}

TEST(every_encoding_multiplies) {
    check_every_encoding(open_cpu, token_counts);
}

TEST(norms_biases_and_activations_fuse) {
    check_every_fusion(open_cpu, token_counts);
}

TEST(inputs_are_rounded_and_reordered) {
    check_every_input_form(open_cpu, (const uint32_t[]){1, 7, 0});
    check_rounded_inputs(open_cpu);
}

/* How rows are cut into bands, and those are paired, depends on their number and on the threads'. */
TEST(every_height_multiplies) {
    const encoding *e = sample_encodings;
    int usual = omp_get_max_threads();
    omp_set_num_threads(1);
    for (uint32_t rows = 50; rows < 1300; rows += rows / 4)
        check_projection(open_cpu,
                         &(projection_case){{e[rows % 4], e[2]}, {rows, 35}, 40, rows % 3 ? 1 : 9, .has_bias = true});
    omp_set_num_threads(usual);
}

TEST(coarse_rows_leave_the_others_fine) {
    static const struct {
        uint32_t tokens;
        row_range coarse;
    } batches[] = {{1, {0, 1}}, {3, {1, 3}}, {5, {1, 4}}, {30, {6, 25}}, {31, {0, 31}}};
    for (const encoding *stored = sample_encodings; stored->bits; stored++) {
        encoding partner = sample_encodings[1];
        partner.rotated = stored->rotated;
        for (size_t b = 0; b < COUNT_OF(batches); b++)
            check_projection(open_cpu, &(projection_case){{stored[0], partner},
                                                          {70, 9},
                                                          329,
                                                          batches[b].tokens,
                                                          .outlier = b % 2 ? 3000 : 0,
                                                          .coarse_rows = batches[b].coarse,
                                                          .coarse_table_rows = batches[b].tokens * 2 / 3});
    }
}

/* One row of the highest codes, under a scale of 1. */
static void check_highest_codes(uint32_t bits, const float values[RUN_COLUMNS]) {
    qerror err;
    matrix_layout layout;
    assert_ok(
        matrix_layout_init(&layout, (encoding){CODES_UNIFORM, bits, SCALES_F32, .group = 0}, 1, RUN_COLUMNS, &err));
    float data[PANEL_ROWS + RUN_COLUMNS * PANEL_ROWS / sizeof(float)] = {1}, floats[RUN_COLUMNS], out[2][BAND_ROWS];
    memset(data + PANEL_ROWS, 0xff, layout.bytes - layout.scale_bytes);
    term_run terms[2];
    matrix_input input = {1, .floats = floats};
    input.runs[form_for(kernels->narrow_bits, layout.encoding)] = terms;
    kernels->prepare(&(decoder_shape){0}, &(projection){0}, values, RUN_COLUMNS, &input, 0);
    kernels->multiply(&(cpu_band){&(cpu_matrix){&layout, .data = (uint8_t *)data}, {0, 1}, out[0]}, 1, &input);
    double weight = (1 << (bits - 1)) - 1, expected = 0, peak = 0;
    for (size_t i = 0; i < RUN_COLUMNS; i++) {
        expected += weight * values[i];
        peak = fmax(peak, fabsf(values[i]));
    }
    assert_that(fabs(out[0][0] - expected) <= 0x1p-10 * RUN_COLUMNS * weight * peak, "%u bits: %g, not %g", bits,
                out[0][0], expected);
}

/* Inputs of one sign and nearly one size make the largest sums, and some of them round up all together. */
TEST(no_sum_overflows) {
    random_state random = {8};
    for (uint32_t trial = 0; trial < 900; trial++) {
        float values[RUN_COLUMNS], size = (float)(trial % 2 ? 1 : -1), peak = 1 + 3 * (float)random_unit(&random);
        for (size_t i = 0; i < RUN_COLUMNS; i++)
            values[i] = size * (trial > 5 && i % 16 == 0 ? peak : 1);
        check_highest_codes(6 + trial % 3, values);
    }
}

TEST(nan_is_not_lost) {
    check_nan_is_not_lost(open_cpu, token_counts);
}

TEST(attention) {
    check_every_attention(open_cpu);
}

TEST(attention_over_several_slices) {
    static const attention_case cases[] = {
        {2, 1, 8, 4, CACHE_F32, .batches = {{0, 250}, {250, 12}, {262, 250}, {512, 1}, {510, 5}, {255, 1}}},
        {5, 1, 8, 0, CACHE_INT8, .batches = {{0, 254}, {254, 7}, {261, 1}}},
        {2, 1, 8, 4, CACHE_F32, .batches = {{0, 250}, {250, 250}, {500, 50}, {550, 1}, {530, 12}, {551, 1}},
         .window = 280},
        {3, 3, 8, 0, CACHE_F32, .batches = {{0, 256}, {256, 30}, {286, 1}}, .window = 10, .alibi = true},
    };
    int usual = omp_get_max_threads();
    for (int threads = 1; threads <= 5; threads += 4) {
        omp_set_num_threads(threads);
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            check_attention(open_cpu, &cases[i]);
    }
    omp_set_num_threads(usual);
}

TEST(an_int8_cache) {
    check_int8_cache(open_cpu);
}

TEST(embedding) {
    check_every_embedding(open_cpu);
}

TEST(norms_and_blends) {
    check_row_operations(open_cpu);
}

TEST(whole_models) {
    check_every_tiny_model(open_cpu, 70, 90);
}

TEST(sequences_in_step) {
    check_sequences_in_step(open_cpu, pack_tiny(TINY_GPT2, "{}"), 4);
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

TEST(logits_depend_on_neither_batch_nor_threads) {
    qerror err;
    const char *folder = tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("llama"), 1);
    assert_ok(pack_with_rules(
        folder,
        "{\"_default\": \"int4wo-32\", \"*.up_proj\": \"nf4\", \"*.o_proj\": \"bf16\", \"*.k_proj\": \"int8wo\","
        "\"*.q_proj\": \"fp6\", \"*.down_proj\": \"float8dq-row\"}",
        scratch_path("m.qm"), &err));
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
        cmocka_unit_test(every_height_multiplies),
        cmocka_unit_test(inputs_are_rounded_and_reordered),
        cmocka_unit_test(coarse_rows_leave_the_others_fine),
        cmocka_unit_test(no_sum_overflows),
        cmocka_unit_test(nan_is_not_lost),
        cmocka_unit_test(attention),
        cmocka_unit_test(attention_over_several_slices),
        cmocka_unit_test(an_int8_cache),
        cmocka_unit_test(embedding),
        cmocka_unit_test(norms_and_blends),
        cmocka_unit_test(whole_models),
        cmocka_unit_test(sequences_in_step),
        cmocka_unit_test(softmax_sums_match_double_precision),
        cmocka_unit_test(damaged_weights_are_an_error),
        cmocka_unit_test(logits_depend_on_neither_batch_nor_threads),
    };
    const cpu_kernels *sets[MAX_KERNEL_SETS + 1];
    size_t count = cpu_kernel_sets(sets);
#ifdef __x86_64__
    sets[count++] = &emulated_avx512_kernels;
#endif
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        kernels = sets[i];
        failures += cmocka_run_group_tests_name(kernels->math.name, tests, NULL, NULL);
    }
    return failures != 0;
}
