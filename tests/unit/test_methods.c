/* Properties of the methods, seen through packed files. Their errors are compared with the originals' in
 * tests/reference/test_methods.py. */
#include "format/decode.h"
#include "format/minifloat.h"
#include "format/qfile.h"
#include "format/tables.h"
#include "quantize/codebook.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <float.h>
#include <math.h>
#include <omp.h>

enum { ROWS = 300, COLUMNS = 450, WEIGHTS = ROWS * COLUMNS };

static const char *const schemes[] = {
    "bf16",           "int8wo",      "int8wo-32", "int4wo-32",     "int4wo-256", "int4wo-64-hqq",  "uintx-1-32",
    "uintx-2-64-hqq", "uintx-6-128", "nf4",       "nf4-32-single", "codebook",   "codebook-6-256", "codebook-5-64",
    "codebook-8-128", "fp4",         "fp6",       "float8wo",      "qint2",      "qint4"};

static float weights[WEIGHTS], decoded[WEIGHTS];

static void fill_normal(uint64_t seed, float mean, float deviation) {
    random_state random = {seed};
    for (size_t i = 0; i < WEIGHTS; i++)
        weights[i] = mean + deviation * random_normal(&random);
}

/* With the tails that fill_normal() lacks. */
static void fill_exactly_normal(uint64_t seed) {
    random_state random = {seed};
    for (size_t i = 0; i < WEIGHTS; i++) {
        double radius = sqrt(-2 * log(1 - random_unit(&random)));
        weights[i] = (float)(radius * cos(2 * M_PI * random_unit(&random)));
    }
}

static bool pack_weights(const char *scheme_text, qerror *err) {
    tiny_model *tiny = tiny_model_from_config("{}");
    memcpy(tiny_model_add(tiny, "w.weight", "F32", shape_of(ROWS, COLUMNS, 0), 0, 0)->values, weights, sizeof weights);
    char *rules = must_format("{\"w\": \"%s\"}", scheme_text);
    bool ok = pack_with_rules(tiny_model_save(tiny, scratch_path("w"), 1), rules, scratch_path("w.qm"), err);
    free(rules);
    return ok;
}

/* Fills `decoded`, checks the recorded SQNR, and returns the error's length relative to the weights'. */
static double round_trip(const char *scheme_text) {
    qerror err;
    assert_ok(pack_weights(scheme_text, &err));
    qfile *file = qfile_open(scratch_path("w.qm"), &err);
    assert_ok(file);
    const qtensor *tensor = qfile_find_tensor(file, "w.weight");
    double signal = 0, noise = 0;
    for (uint32_t row = 0; row < ROWS; row++)
        matrix_decode_row(&tensor->layout, qfile_data(file, tensor->offset), row, decoded + row * COLUMNS);
    for (size_t i = 0; i < WEIGHTS; i++) {
        assert_that(isfinite(decoded[i]), "%s: weight %zu, %g, decodes to %g", scheme_text, i, weights[i], decoded[i]);
        signal += (double)weights[i] * weights[i];
        noise += pow((double)decoded[i] - weights[i], 2);
    }
    assert_that(noise == 0 ? isinf(tensor->sqnr_db) : fabs(tensor->sqnr_db - 10 * log10(signal / noise)) < 0.02,
                "%s: the SQNR is recorded as %g, and is %g", scheme_text, tensor->sqnr_db, 10 * log10(signal / noise));
    qfile_close(file);
    return noise == 0 ? 0 : sqrt(noise / signal);
}

TEST(no_weight_is_further_off_than_half_a_step) {
    fill_normal(1, 0.3F, 1);
    for (int bits = 2; bits <= 6; bits++) {
        char *name = must_format("uintx-%d-128", bits);
        round_trip(name);
        for (size_t i = 0; i < WEIGHTS; i++) {
            size_t first = i - i % COLUMNS % 128, end = MIN_OF(first + 128, (i / COLUMNS + 1) * COLUMNS);
            float low = INFINITY, high = -INFINITY;
            for (size_t j = first; j < end; j++) {
                low = MIN_OF(low, weights[j]);
                high = MAX_OF(high, weights[j]);
            }
            /* Rounding the scale and the offset to bf16 may lengthen the step by 2^-7. */
            assert_that(fabsf(decoded[i] - weights[i]) <= (high - low) / (float)((1 << bits) - 1) / 2 * (1 + 0x1p-7F),
                        "%s, %zu", name, i);
        }
        free(name);
    }
}

TEST(nf4_takes_the_nearest_level) {
    fill_normal(2, 0, 0.05F);
    round_trip("nf4-32-single");
    for (size_t i = 0; i < 32; i++) {
        float peak = 0;
        for (size_t j = 0; j < 32; j++)
            peak = fmaxf(peak, fabsf(weights[j]));
        for (size_t level = 0; level < TABLE_ENTRIES; level++)
            assert_true(fabsf(decoded[i] - weights[i]) <= fabsf(nf4_levels[level] * peak - weights[i]));
    }
    assert_true(round_trip("nf4") < 1.005 * round_trip("nf4-single"));
}

TEST(fp4_takes_the_nearest_level) {
    fill_normal(2, 0, 0.05F);
    round_trip("fp4-32-single");
    for (size_t i = 0; i < WEIGHTS; i++) {
        size_t column = i % COLUMNS / 32 * 32;
        float peak = largest_magnitude(weights + i / COLUMNS * COLUMNS + column, MIN_OF(32, COLUMNS - column));
        for (size_t level = 0; level < TABLE_ENTRIES; level++)
            assert_true(fabsf(decoded[i] - weights[i]) <=
                        fabsf(fp4_levels[level] * peak - weights[i]) + peak * 0x1p-22F);
    }
}

TEST(a_minifloat_is_the_nearest_level_and_ties_go_to_even) {
    for (uint32_t bits = 6; bits <= 8; bits += 2)
        for (int32_t code = 0, found; minifloat_level(bits, (uint32_t)code) < MINIFLOAT_LARGEST(bits); code++) {
            float level = minifloat_level(bits, (uint32_t)code), next = minifloat_level(bits, (uint32_t)code + 1),
                  tie = (level + next) / 2;
            assert_true(minifloat_nearest(bits, nextafterf(tie, 0), &found) == level && found == code);
            assert_true(minifloat_nearest(bits, -nextafterf(tie, next), &found) == -next &&
                        found == code + 1 + (1 << (bits - 1)));
            assert_true(minifloat_nearest(bits, tie, &found) == (code % 2 ? next : level));
            assert_true(minifloat_nearest(bits, 1e9F, &found) == MINIFLOAT_LARGEST(bits));
        }
}

TEST(quantos_shift_is_exact_in_bf16) {
    random_state random = {11};
    for (int trial = 0; trial < 100000; trial++) {
        float low = random_normal(&random), range = expf(3 * random_normal(&random)), middle = trial % 2 ? 2 : 8;
        grid fit = quanto_grid((weight_group){.low = low, low + range}, middle);
        float shift = middle * fit.scale - fit.offset;
        assert_true(round_to_bf16(fit.scale) == fit.scale && round_to_bf16(fit.offset) == fit.offset);
        assert_true(round_to_bf16(shift) == shift && fabsf(shift + low) <= (fabsf(low) + range) * 0x1p-7F);
    }
}

TEST(hqq_beats_rounding_to_nearest) {
    for (int large = 0; large < 2; large++) {
        fill_normal(3, 0, large ? 3 : 0.02F); /* only large weights reach the shrinking of outliers */
        assert_true(round_trip("int4wo-64-hqq") < 0.99 * round_trip("int4wo-64"));
    }
}

/* ggml's Q4_K leaves 0.0713 of such weights at the same 4.5 bits. */
TEST(the_default_scheme_beats_q4_k_on_normal_weights) {
    fill_exactly_normal(8);
    assert_true(round_trip(DEFAULT_SCHEME) < 0.069);
}

TEST(each_codebook_leaves_the_error_that_searches_expect) {
    fill_exactly_normal(9);
    for (uint32_t bits = MIN_CODEBOOK_BITS; bits <= 8; bits++)
        for (uint32_t group = 32; group <= 128; group *= 2) {
            short_text name = scheme_name(scheme_codebook(bits, group));
            double ratio = pow(round_trip(name.text), 2) / codebook_distortion(bits, group);
            assert_that(ratio > 0.88 && ratio < 1.1, "%s: %g times that", name.text, ratio);
        }
}

TEST(rotation_spreads_outliers_and_is_undone_by_decoding) {
    fill_normal(10, 0, 1);
    for (size_t i = 0; i < WEIGHTS; i += 97)
        weights[i] *= 30;
    assert_true(round_trip("int8wo-rot") < 0.5 * round_trip("int8wo"));
    assert_true(round_trip("nf4-256-rot") < 0.9 * round_trip("nf4-256"));
}

TEST(the_error_does_not_depend_on_the_weights_scale) {
    for (size_t s = 0; s < COUNT_OF(schemes); s++) {
        if (strstr(schemes[s], "hqq")) continue;
        fill_normal(4, 0, 1);
        double usual = round_trip(schemes[s]);
        for (int exponent = -80; exponent <= 80; exponent += 160) {
            fill_normal(4, 0, ldexpf(1, exponent));
            assert_that(fabs(round_trip(schemes[s]) / usual - 1) < 1e-6, "%s at 2^%d", schemes[s], exponent);
        }
    }
}

TEST(zero_constant_and_denormal_groups_stay_finite_and_close) {
    for (size_t s = 0; s < COUNT_OF(schemes); s++) {
        fill_normal(5, 0, 0);
        assert_true(round_trip(schemes[s]) == 0);
        fill_normal(5, -0.1234F, 0);
        /* A codebook's search sees weights on a raster of 2^-7, and has no free offset. */
        assert_that(round_trip(schemes[s]) < (strstr(schemes[s], "codebook") ? 0x1p-7 : 0.004), "%s, constant",
                    schemes[s]);
        fill_normal(5, 0, FLT_TRUE_MIN * 300);
        assert_that(round_trip(schemes[s]) < 1.1, "%s, denormal", schemes[s]);

        fill_normal(5, 0, 1);
        for (size_t c = 0; c < COLUMNS; c++) {
            weights[c] = 0;
            weights[COLUMNS + c] *= FLT_TRUE_MIN * 300;
            weights[2 * COLUMNS + c] = 7;
        }
        round_trip(schemes[s]);
        for (size_t c = 0; c < COLUMNS; c++)
            assert_that(decoded[c] == 0 && fabsf(decoded[COLUMNS + c]) <= FLT_MIN &&
                            fabsf(decoded[2 * COLUMNS + c] - 7) < 0.05F,
                        "%s, among ordinary rows", schemes[s]);
    }
}

TEST(a_weight_beyond_its_scheme_is_an_error) {
    qerror err;
    fill_normal(6, 0, 1);
    weights[WEIGHTS - 1] = -70000;
    assert_fails(pack_weights("f16", &err), "w.weight has a weight of size 70000, too large for f16");
    weights[WEIGHTS - 1] = FLT_MAX;
    assert_fails(pack_weights("int4wo", &err), "too large for int4wo-128");
    assert_ok(pack_weights("none", &err));
}

TEST(the_bytes_do_not_depend_on_the_thread_count) {
    qerror err;
    int threads = omp_get_max_threads();
    fill_normal(7, 0, 0.02F);
    for (size_t s = 0; s < COUNT_OF(schemes); s++) {
        buffer files[2];
        for (int i = 0; i < 2; i++) {
            omp_set_num_threads(i ? 3 : 1);
            assert_ok(pack_weights(schemes[s], &err));
            files[i] = read_file(scratch_path("w.qm"));
        }
        assert_int_equal(files[0].size, files[1].size);
        assert_memory_equal(files[0].data, files[1].data, files[0].size);
        buffer_free(&files[0]);
        buffer_free(&files[1]);
    }
    omp_set_num_threads(threads);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_weight_is_further_off_than_half_a_step),
        cmocka_unit_test(nf4_takes_the_nearest_level),
        cmocka_unit_test(fp4_takes_the_nearest_level),
        cmocka_unit_test(a_minifloat_is_the_nearest_level_and_ties_go_to_even),
        cmocka_unit_test(quantos_shift_is_exact_in_bf16),
        cmocka_unit_test(hqq_beats_rounding_to_nearest),
        cmocka_unit_test(the_default_scheme_beats_q4_k_on_normal_weights),
        cmocka_unit_test(each_codebook_leaves_the_error_that_searches_expect),
        cmocka_unit_test(rotation_spreads_outliers_and_is_undone_by_decoding),
        cmocka_unit_test(the_error_does_not_depend_on_the_weights_scale),
        cmocka_unit_test(zero_constant_and_denormal_groups_stay_finite_and_close),
        cmocka_unit_test(a_weight_beyond_its_scheme_is_an_error),
        cmocka_unit_test(the_bytes_do_not_depend_on_the_thread_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
