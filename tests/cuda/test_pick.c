/* The device's choice of tokens against the sampler on the host, on the stand-in and, from the bundle, on a GPU. */
#include "runtime/sampler.h"
#include "tests/cuda/variant.h"
#include "tests/support/random_matrix.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <math.h>

enum { VOCABULARY = 2500, CHOICES = 2400, LEADERS = 12, DRAWS = 40, HOST_DRAWS = 4000 };

typedef struct {
    qfile *file;
    backend *cuda;
    float logits[VOCABULARY], *uploaded;
} rig;

/* A few likely tokens, anywhere, among very unlikely ones; and likelier ones still that may not be chosen. */
static void rig_open(rig *self, uint64_t seed) {
    static const decoder_shape shape = {.layers = 1, .vocabulary = VOCABULARY};
    qerror err;
    random_state random = {seed};
    for (size_t id = 0; id < VOCABULARY; id++)
        self->logits[id] = (id < CHOICES ? -20.0F : 9.0F) + random_normal(&random);
    for (size_t i = 0; i < LEADERS; i++)
        self->logits[random_below(&random, CHOICES)] = random_normal(&random);
    use_variant(seed % 2 ? REVERSED : FORWARD, "");
    self->file = random_matrices(scratch_path("unused.qm"), &(matrix_request){sample_encodings[0], 1, 1}, 1);
    self->cuda = cuda_backend_open(&(backend_config){self->file, &shape, .context = 1}, &err);
    assert_ok(self->cuda);
    self->uploaded = self->cuda->ops->alloc(self->cuda, VOCABULARY, &err);
    assert_ok(self->uploaded);
}

static void rig_close(rig *self) {
    self->cuda->ops->destroy(self->cuda);
    qfile_close(self->file);
}

/* With chances that are spread evenly from 0 to the last below 1. */
static const int32_t *pick_on_device(rig *self, token_draw draw, uint32_t count) {
    qerror err;
    token_draw draws[DRAWS];
    draw.logits = self->uploaded;
    for (uint32_t i = 0; i < count; i++) {
        draws[i] = draw;
        draws[i].chance = i ? nextafter(i / (count - 1.0), 0) : 0;
    }
    self->cuda->ops->upload(self->cuda, self->uploaded, self->logits, VOCABULARY);
    const int32_t *tokens = self->cuda->ops->pick(self->cuda, draws, count);
    assert_ok(self->cuda->ops->finish(self->cuda, &err));
    return tokens;
}

TEST(tokens_come_as_often_as_on_the_host) {
    static const sampling cases[] = {
        {0.8, 5, 1, 0, 1}, {1, 0, 0.6, 0, 1},    {1.5, 7, 0.8, 0, 1.7},
        {1, 0, 1, 0.3, 1}, {0.7, 3000, 0, 0, 1}, {0, 0, 1, 0, 9},
    };
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        rig device;
        rig_open(&device, c);
        int32_t best = best_token(device.logits, CHOICES), gap = (best + 1) % CHOICES;
        const int32_t history[] = {best, VOCABULARY - 1, best};
        sampler host = sampler_make(&cases[c], CHOICES, c);
        host.gaps = &(token_list){.ids = &gap, .count = c % 2};
        if (c % 2) device.logits[gap] = 5;
        double expected[VOCABULARY] = {}, got[VOCABULARY] = {};
        for (size_t i = 0; i < HOST_DRAWS; i++)
            expected[sampler_pick(&host, device.logits, history, COUNT_OF(history))] += 1.0 / HOST_DRAWS;
        const int32_t *tokens =
            pick_on_device(&device, sampler_next_draw(&host, NULL, history, COUNT_OF(history)), DRAWS);
        for (size_t i = 0; i < DRAWS; i++)
            got[tokens[i]] += 1.0 / DRAWS;
        for (size_t id = 0; id < VOCABULARY; id++)
            assert_that((got[id] > 0) == (expected[id] > 0) && fabs(got[id] - expected[id]) < 2.0 / DRAWS,
                        "case %zu: token %zu has a share of %g, not %g", c, id, got[id], expected[id]);
        sampler_free(&host);
        rig_close(&device);
    }
}

/* They differ only in the last of a depth's three digits. */
TEST(top_k_parts_close_logits) {
    rig device;
    rig_open(&device, 0);
    for (size_t id = 0; id < 4; id++)
        device.logits[id * 700] = 7 - 1e-6F * (float)id;
    const int32_t *tokens = pick_on_device(&device, (token_draw){.settings = {1, 2, 1, 0, 1}, CHOICES}, 4);
    assert_memory_equal(tokens, ((int32_t[]){0, 0, 700, 700}), sizeof(int32_t[4]));
    rig_close(&device);
}

TEST(greedy_takes_the_first_of_equals_and_sees_every_logit_that_is_not_finite) {
    rig device;
    rig_open(&device, 1);
    const token_draw greedy = {.choices = CHOICES}, random = {.settings = PLAIN_SAMPLING, CHOICES};
    device.logits[1000] = device.logits[1030] = device.logits[2024] = 8;
    assert_int_equal(*pick_on_device(&device, greedy, 1), 1000);
    const float wrong[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        device.logits[VOCABULARY - 1] = wrong[i];
        assert_int_equal(*pick_on_device(&device, i % 2 ? greedy : random, 1), NO_TOKEN);
    }
    rig_close(&device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_come_as_often_as_on_the_host),
        cmocka_unit_test(top_k_parts_close_logits),
        cmocka_unit_test(greedy_takes_the_first_of_equals_and_sees_every_logit_that_is_not_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
