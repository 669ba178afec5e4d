/* Gradients against finite differences of the forward pass, and predicted divergences against real ones. */
#include "quantize/plan.h"
#include "quantize/survey.h"
#include "quantize/tape.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/scratch.h"

#include <math.h>

enum { TOKENS = 70 }; /* past the windows and the short contexts */

static void see_nothing(void *, const qtensor *, const float *, const float *, uint32_t) {
}

static double dot(const float *a, const float *b, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

typedef struct {
    layered_model source;
    token_runs runs;
    size_t floats;
    float *state, *weights, *direction; /* a layer's input; what its output is multiplied by; how the input is moved */
} probe;

static double weighted_output(probe *self, uint32_t layer, float distance) {
    qerror err;
    for (size_t i = 0; i < self->floats; i++)
        self->source.hidden[i] = self->state[i] + distance * self->direction[i];
    assert_ok(layered_run_loaded(&self->source, layer, self->runs, NULL, &err));
    return dot(self->source.hidden, self->weights, self->floats);
}

static void check_layer(probe *self, uint32_t layer, const char *name) {
    qerror err;
    backend *tape = self->source.pass.device;
    float step = 2e-3F * (float)sqrt(dot(self->state, self->state, self->floats) / (double)self->floats);
    assert_ok(layered_load(&self->source, layer, &err));
    double slope = (weighted_output(self, layer, step) - weighted_output(self, layer, -step)) / (2 * step);
    tape_record(tape);
    weighted_output(self, layer, 0);
    float *gradient =
        memcpy(tape_gradient(tape, self->source.pass.hidden), self->weights, self->floats * sizeof(float));
    assert_ok(
        tape_rewind(tape, host_math_choose(&err), &self->source.floats, (matrix_watcher){see_nothing, NULL}, &err));
    double found = dot(gradient, self->direction, self->floats), usual = sqrt(dot(gradient, gradient, self->floats));
    bool has_kinks = self->source.model.network.shape.activation == ACTIVATION_RELU;
    assert_that(fabs(found - slope) < (has_kinks ? 0.08 : 0.004) * usual,
                "%s, layer %u: %g, and the slope is %g, of about %g", name, layer, found, slope, usual);
    memcpy(self->state, self->source.hidden, self->floats * sizeof(float));
}

/* Routers of zeros give the experts constant weights, as the tape takes them to be. */
static void check_gradients(tiny_model *tiny, const char *name) {
    static const char *const routers[] = {".gate.weight", ".router.weight", ".wg.weight"};
    for (tiny_tensor *tensor = tiny->tensors; tensor < tiny->tensors + tiny->count; tensor++)
        for (size_t i = 0; i < COUNT_OF(routers); i++)
            if (text_ends_with(tensor->name, routers[i]))
                memset(tensor->values, 0, tensor->shape.elements * sizeof(float));
    qerror err;
    checkpoint source;
    int32_t ids[TINY_PROMPT_TOKENS];
    tiny_prompt(ids);
    probe self = {.runs = {ids, TOKENS, TOKENS}};
    assert_ok(checkpoint_open(&source, tiny_model_save(tiny, scratch_path("%s", name), 1), &err) &&
              layered_open_source_on(&self.source, tape_open, &source, self.runs, &err) &&
              layered_embed(&self.source, self.runs, &err));
    self.floats = TOKENS * self.source.model.network.shape.width;
    self.state = memcpy(must_alloc(3 * self.floats, sizeof(float)), self.source.hidden, self.floats * sizeof(float));
    self.weights = self.state + self.floats;
    self.direction = self.weights + self.floats;
    random_state random = {3};
    for (size_t i = 0; i < 2 * self.floats; i++)
        self.weights[i] = random_normal(&random);
    for (uint32_t layer = 0; layer < self.source.model.network.shape.layers; layer++)
        check_layer(&self, layer, name);
    free(self.state);
    layered_close(&self.source);
    checkpoint_close(&source);
}

TEST(each_familys_gradient_is_the_slope_of_its_forward_pass) {
    for (tiny_kind kind = 0; kind < TINY_KINDS; kind++)
        check_gradients(tiny_model_make(kind), tiny_names[kind]);
    for (const char *const *name = tiny_families; *name; name++)
        check_gradients(tiny_family_make(*name), *name);
}

/* What rounding one tensor alone does: its relative squared error, and the divergence. */
static void measure_rounding(const char *folder, const inventory_item *item, const float *truth, double *distortion,
                             double *kl) {
    qerror err;
    char *rules = must_format("{\"%s\": \"codebook-6-32\"}", item->names.spellings[0]);
    const char *path = scratch_path("one.qm");
    assert_ok(pack_with_rules(folder, rules, path, &err));
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    *distortion = pow(10, -qfile_find_tensor(file, item->source->name)->sqnr_db / 10);
    float *logits = tiny_logits(cpu_backend_open, path, CACHE_F32, TINY_PROMPT_TOKENS, TINY_PROMPT_TOKENS);
    *kl = mean_kl(truth, logits, TINY_PROMPT_TOKENS);
    free(logits);
    qfile_close(file);
    free(rules);
}

TEST(a_sensitivity_predicts_what_rounding_its_tensor_costs) {
    static const char *const names[] = {"gemma2", "qwen3"};
    enum { REPEATS = 8 };
    int32_t ids[REPEATS][TINY_PROMPT_TOKENS];
    for (size_t i = 0; i < REPEATS; i++)
        tiny_prompt(ids[i]);
    for (size_t n = 0; n < COUNT_OF(names); n++) {
        qerror err;
        checkpoint source;
        inventory stock;
        double sensitivities[MAX_TINY_TENSORS], distortion, kl;
        float *truth = tiny_logits(cpu_backend_open, pack_tiny_family(names[n], "{}"), CACHE_F32, TINY_PROMPT_TOKENS,
                                   TINY_PROMPT_TOKENS);
        const token_runs runs = {(const int32_t *)ids, REPEATS * TINY_PROMPT_TOKENS, TINY_PROMPT_TOKENS};
        assert_ok(checkpoint_open(&source, scratch_path("%s", names[n]), &err) &&
                  inventory_take(&stock, &source, &err) && plan_schemes(&stock, &(rule_set){0}, NULL, &err) &&
                  survey_sensitivities(&source, &stock, host_math_choose(&err), runs, NULL, sensitivities, &err));
        for (size_t i = 0; i < stock.network_count; i++) {
            if (stock.items[i].role != ROLE_LINEAR && stock.items[i].role != ROLE_VOCABULARY) continue;
            measure_rounding(source.folder, &stock.items[i], truth, &distortion, &kl);
            double ratio = sensitivities[i] * distortion / kl;
            bool is_value = strstr(stock.tensors[i].name, "v_proj"); /* survey.h says why those come out low */
            assert_that(ratio > (is_value ? 0.125 : 0.5) && ratio < 2, "%s, %s: %g times the true %g", names[n],
                        stock.tensors[i].name, ratio, kl);
        }
        free(truth);
        inventory_free(&stock);
        checkpoint_close(&source);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_familys_gradient_is_the_slope_of_its_forward_pass),
        cmocka_unit_test(a_sensitivity_predicts_what_rounding_its_tensor_costs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
