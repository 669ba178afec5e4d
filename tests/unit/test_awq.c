/* AWQ: its statistics and its clip search against plain arithmetic, and its folds on whole tiny models. */
#include "format/decode.h"
#include "quantize/clip.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/scratch.h"

#include <omp.h>

enum { TOKENS = 300, SCORED_TOKENS = 120 };

static const host_math *math(void) {
    qerror err;
    const host_math *chosen = host_math_choose(&err);
    assert_ok(chosen);
    return chosen;
}

/* Channels of very different sizes, with a part that all of them share. */
static float *random_inputs(uint32_t channels, random_state *random) {
    float *rows = must_alloc((size_t)TOKENS * channels, sizeof *rows);
    for (size_t t = 0; t < TOKENS; t++) {
        float shared = 1 + random_normal(random);
        for (size_t k = 0; k < channels; k++)
            rows[t * channels + k] = (shared + random_normal(random)) * (k % 37 ? 1.0F : 8.0F);
    }
    return rows;
}

static input_stats stats_of(const float *rows, uint32_t channels) {
    input_stats stats = input_stats_make(channels);
    input_stats_add(&stats, math(), NULL, (norm_vectors){0}, rows, 1);
    input_stats_add(&stats, math(), NULL, (norm_vectors){0}, rows + channels, TOKENS - 1);
    input_stats_finish(&stats, math(), TOKENS);
    return stats;
}

static void expect_moments(const input_stats *stats, const float *rows, size_t a, size_t b) {
    double magnitude = 0, moment = 0;
    for (const float *row = rows; row < rows + (size_t)TOKENS * stats->channels; row += stats->channels) {
        magnitude += fabsf(row[a]) / (double)TOKENS;
        moment += (double)row[a] * row[b] / TOKENS;
    }
    assert_true(fabs(stats->magnitudes[a] / magnitude - 1) < 1e-5);
    assert_true(fabs(*covariance_at(stats, a, b) / moment - 1) < 1e-5);
}

TEST(statistics_are_the_means_over_the_tokens) {
    static const uint32_t widths[] = {1, 57, 256, 531};
    random_state random = {1};
    for (const uint32_t *width = widths; width < widths + COUNT_OF(widths); width++) {
        float *rows = random_inputs(*width, &random);
        input_stats stats = stats_of(rows, *width);
        for (size_t a = 0; a < *width; a++)
            for (size_t b = a - a % COVARIANCE_SIDE; b < MIN_OF(ROUND_UP(a + 1, COVARIANCE_SIDE), *width); b++)
                expect_moments(&stats, rows, a, b);
        assert_int_equal(input_stats_revive(&stats), 0);
        input_stats_free(&stats);
        free(rows);
    }
}

/* By a pass over the tokens. */
static double output_error(const float *inputs, uint32_t channels, weight_group weights, grid fit) {
    double sum = 0;
    for (size_t t = 0; t < TOKENS; t++) {
        double change = 0;
        for (size_t k = 0; k < weights.count; k++) {
            double level = rint((weights.values[k] - (double)fit.offset) / fit.scale);
            double decoded = fmin(fmax(level, -fit.middle), fit.middle - 1) * fit.scale + fit.offset;
            change += (decoded - weights.values[k]) * inputs[t * channels + k];
        }
        sum += change * change;
    }
    return sum;
}

TEST(clipping_lowers_the_output_error_at_any_width_and_size) {
    enum { CHANNELS = 300, GROUPS = 40 };
    static const uint32_t groups[] = {32, 64, 128, 256};
    static const float sizes[] = {0.02F, 1e-25F, 1e25F};
    random_state random = {2};
    float *inputs = random_inputs(CHANNELS, &random), values[MAX_GROUP];
    input_stats stats = stats_of(inputs, CHANNELS);
    for (uint32_t bits = 1; bits <= 8; bits++) {
        uint32_t group = groups[bits % COUNT_OF(groups)];
        clip_metric metric = clip_metric_make(math(), &stats, NULL, group);
        double plain_share = 0, hqq_share = 0;
        for (size_t trial = 0; trial < GROUPS; trial++) {
            size_t index = trial % DIV_UP(CHANNELS, group), first = index * group;
            for (size_t k = 0; k < group; k++)
                values[k] = sizes[trial % COUNT_OF(sizes)] * random_normal(&random);
            weight_group weights = measure_group(values, MIN_OF(group, CHANNELS - first));
            grid_form form = {.middle = (float)(1 << (bits - 1))};
            grid whole = min_max_grid(weights, form);
            double before = output_error(inputs + first, CHANNELS, weights, whole);
            double plain =
                output_error(inputs + first, CHANNELS, weights, clip_search(&metric, index, weights, form, false));
            double hqq =
                output_error(inputs + first, CHANNELS, weights, clip_search(&metric, index, weights, form, true));
            assert_that(plain < 1.05 * before && hqq < 1.05 * plain, "%u bits: %g, %g, %g", bits, before, plain, hqq);
            plain_share += plain / before / GROUPS;
            hqq_share += hqq / before / GROUPS;
        }
        assert_that(plain_share < 0.75 && hqq_share <= plain_share, "%u bits: %g and %g", bits, plain_share, hqq_share);
        clip_metric_free(&metric);
    }
    input_stats_free(&stats);
    free(inputs);
}

/* Makes some rows of a tensor 30 times as large, and the columns that read them as much smaller. */
static void plant_outliers(tiny_model *tiny, const char *producer, const char *const *readers) {
    enum { EVERY = 12 }; /* divides TINY_LLAMA's head size, so that query heads agree */
    for (tiny_tensor *tensor = tiny->tensors; tensor < tiny->tensors + tiny->count; tensor++) {
        size_t width = tensor->shape.elements / tensor->shape.sides[0];
        for (size_t i = 0; strstr(tensor->name, producer) && i < tensor->shape.elements; i++)
            tensor->values[i] *= i / width % EVERY ? 1 : 30;
        for (const char *const *reader = readers; *reader; reader++)
            for (size_t i = 0; strstr(tensor->name, *reader) && i < tensor->shape.elements; i++)
                tensor->values[i] /= i % width % EVERY ? 1 : 30;
    }
}

static double kl_of_packing(const char *folder, const char *rules_json) {
    qerror err;
    assert_ok(pack_with_rules(folder, "{}", scratch_path("float.qm"), &err) &&
              pack_with_rules(folder, rules_json, scratch_path("packed.qm"), &err));
    float *truth = tiny_logits(cpu_backend_open, scratch_path("float.qm"), CACHE_F32, SCORED_TOKENS, SCORED_TOKENS);
    float *got = tiny_logits(cpu_backend_open, scratch_path("packed.qm"), CACHE_F32, SCORED_TOKENS, SCORED_TOKENS);
    double kl = mean_kl(truth, got, SCORED_TOKENS);
    free(truth);
    free(got);
    return kl;
}

TEST(every_input_gets_scales_that_protect_its_outliers) {
    static const struct {
        const char *producer, *readers[MAX_LINEAR_PARTS + 1], *rules;
    } inputs[] = {
        {"input_layernorm", {"q_proj.w", "k_proj.w", "v_proj.w"}, "{\"re:.*[qkv]_proj\": \"%s\"}"},
        {"v_proj", {"o_proj.w"}, "{\"*.o_proj\": \"%s\", \"*.v_proj\": \"uintx-8-32\"}"},
        {"v_proj", {"o_proj.w"}, "{\"*.o_proj\": \"%s\"}"},
        {"post_attention", {"gate_proj.w", "up_proj.w"}, "{\"*.gate_proj\": \"%s\"}"},
        {"up_proj", {"down_proj.w"}, "{\"*.down_proj\": \"%s\", \"*.up_proj\": \"uintx-8-32\"}"},
        {"model.norm", {"lm_head"}, "{\"lm_head\": \"%s\"}"},
    };
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        tiny_model *tiny = tiny_model_make(TINY_LLAMA);
        plant_outliers(tiny, inputs[i].producer, inputs[i].readers);
        const char *folder = tiny_model_save(tiny, scratch_path("outliers"), 1), *slot = strstr(inputs[i].rules, "%s");
        double kl[2];
        for (int awq = 0; awq < 2; awq++) {
            char *rules = must_format("%.*s%s%s", (int)(slot - inputs[i].rules), inputs[i].rules,
                                      awq ? "awq-uint4-64" : "int4wo-64", slot + 2);
            kl[awq] = kl_of_packing(folder, rules);
            free(rules);
        }
        assert_that(kl[1] < kl[0] / 10, "%s: KL %g with AWQ, %g without", inputs[i].rules, kl[1], kl[0]);
    }
}

/* At 8 bits, rounding is too small to hide a scale that went to the wrong place. */
TEST(folds_keep_the_function) {
    static const char *const rules[] = {
        "{\"*\": \"awq-uint8-32\"}",
        "{\"_default\": \"awq-uint8-64-hqq\", \"re:.*(v_proj|up_proj|c_attn|c_fc)\": null}",
        "{\"_default\": \"int8wo-32\", \"re:.*(k_proj|o_proj|down_proj|gate_proj|c_proj)\": \"awq-uint8-256\"}",
    };
    for (int variant = 0; variant <= TINY_KINDS; variant++) {
        tiny_model *tiny = tiny_model_make(MIN_OF(variant, TINY_GPT2));
        if (variant == TINY_KINDS) tiny_model_set(tiny, "activation_function", "\"relu\"");
        const char *folder = tiny_model_save(tiny, scratch_path("fold%d", variant), 1);
        for (size_t i = 0; i < COUNT_OF(rules); i++) {
            double kl = kl_of_packing(folder, rules[i]);
            assert_that(kl < 1e-3, "model %d with %s: KL %g", variant, rules[i], kl);
        }
        qerror err;
        qfile *file = qfile_open(scratch_path("packed.qm"), &err);
        assert_ok(file);
        const qtensor *down = qfile_find_tensor(file, variant < TINY_GPT2 ? "model.layers.1.mlp.down_proj.weight"
                                                                          : "h.1.mlp.c_proj.weight");
        assert_int_equal(down->layout.encoding.column_scales, variant == TINY_GPT2); /* only GELU stops a fold */
        qfile_close(file);
    }
}

/* Row after row, a matrix times the gain of the norm before it. */
static double *gained_weights(const char *path, const char *matrix_name, const char *gain_name, float *gains,
                              size_t *count) {
    qerror err;
    qfile *file = qfile_open(path, &err);
    assert_ok(file && qfile_read_floats(file, qfile_find_tensor(file, gain_name), gains, &err));
    const qtensor *matrix = qfile_find_tensor(file, matrix_name);
    size_t columns = matrix->layout.columns;
    *count = matrix->shape.elements;
    double *products = must_alloc(*count, sizeof *products);
    float *values = must_alloc(columns, sizeof *values);
    for (uint32_t row = 0; row < matrix->layout.rows; row++) {
        matrix_decode_row(&matrix->layout, qfile_data(file, matrix->offset), row, values);
        for (size_t k = 0; k < columns; k++)
            products[row * columns + k] = (double)values[k] * gains[k];
    }
    free(values);
    qfile_close(file);
    return products;
}

/* As a router must, or a token could go to another expert. */
TEST(a_float_layer_behind_a_folded_norm_stays_exact) {
    const char *matrix = "model.layers.1.self_attn.k_proj.weight", *gain = "model.layers.1.input_layernorm.weight";
    for (tiny_kind kind = TINY_LLAMA; kind <= TINY_TIED_LLAMA; kind++) {
        float gains[2][140] = {0};
        size_t count;
        double *before = gained_weights(pack_tiny(kind, "{}"), matrix, gain, gains[0], &count);
        double *after = gained_weights(pack_tiny(kind, "{\"_default\": \"awq-uint4\", \"*.k_proj\": null}"), matrix,
                                       gain, gains[1], &count);
        size_t rescaled = 0;
        for (size_t k = 1; k < 72; k++)
            rescaled += gains[0][k] / gains[1][k] != gains[0][0] / gains[1][0];
        assert_true(rescaled > 0);
        assert_memory_equal(before, after, count * sizeof *before);
        free(before);
        free(after);
    }
}

TEST(the_bytes_do_not_depend_on_the_threads) {
    int threads = omp_get_max_threads();
    buffer files[2];
    for (int i = 0; i < 2; i++) {
        omp_set_num_threads(1 + 2 * i);
        files[i] = read_file(pack_tiny(TINY_LLAMA, "{\"*\": \"awq-uint4-32-hqq\"}"));
    }
    omp_set_num_threads(threads);
    assert_int_equal(files[0].size, files[1].size);
    assert_memory_equal(files[0].data, files[1].data, files[0].size);
    buffer_free(&files[0]);
    buffer_free(&files[1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(statistics_are_the_means_over_the_tokens),
        cmocka_unit_test(clipping_lowers_the_output_error_at_any_width_and_size),
        cmocka_unit_test(every_input_gets_scales_that_protect_its_outliers),
        cmocka_unit_test(folds_keep_the_function),
        cmocka_unit_test(a_float_layer_behind_a_folded_norm_stays_exact),
        cmocka_unit_test(the_bytes_do_not_depend_on_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
