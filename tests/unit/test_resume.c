/* A calibrated pack that is stopped at any write, and then run again. */
#include "tests/support/check.h"
#include "tests/support/mishap.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <omp.h>

#define RULES \
    "{\"*.0.mlp.up_proj\": \"nf4\", \"*_attn.*\": \"awq-uint4-64\", \"*_proj\": \"gptq-4\", " \
    "\"*embed_tokens\": \"int4wo\"}"

static pack_goal goal;
static const pack_options *stopped_options;
static const char *folder, *path, *partial_path, *text_path, *saved_path;

static int make_model(void **) {
    omp_set_num_threads(1); /* OpenMP's threads do not survive a fork */
    folder = add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("model"), 1));
    path = scratch_path("out.qm");
    partial_path = scratch_path("out.qm.partial");
    saved_path = scratch_path("saved.safetensors");
    text_path = write_text(scratch_path("text.txt"), "Some words to calibrate on, and a few more.");
    return 0;
}

/* Returns the writes that it took. */
static long pack(const char *rules, const pack_options *options) {
    qerror err;
    mishap.writes = 0;
    assert_ok(pack_for_goal(folder, rules, goal, path, options, &err));
    assert_false(path_exists(partial_path));
    return mishap.writes;
}

static bool pack_to_be_stopped(void) {
    return pack(RULES, stopped_options);
}

static void pack_until(long last_write, int signal_number, const pack_options *options) {
    unlink(path);
    stopped_options = options;
    stop_at_write(last_write, signal_number, pack_to_be_stopped);
    assert_false(path_exists(path));
}

static void expect_contents(const char *file, const buffer *expected) {
    buffer found = read_file(file);
    assert_int_equal(found.size, expected->size);
    assert_memory_equal(found.data, expected->data, found.size);
    buffer_free(&found);
}

static void check_every_kill(const pack_options *options, long stride) {
    long whole = pack(RULES, options), fewest = whole;
    buffer packed = read_file(path), saved = options->save_activations ? read_file(saved_path) : (buffer){0};
    for (long last = whole - 1; last >= 0; last -= stride) {
        pack_until(last, SIGKILL, options);
        long needed = pack(RULES, options);
        fewest = MIN_OF(fewest, needed);
        expect_contents(path, &packed);
        if (options->save_activations) expect_contents(saved_path, &saved);
    }
    assert_that(fewest < whole / 2, "no run was spared half of its %ld writes", whole);
    buffer_free(&packed);
    buffer_free(&saved);
}

TEST(a_killed_pack_resumes_to_the_same_bytes_from_each_source) {
    check_every_kill(&(pack_options){text_path, .save_activations = saved_path, .calibration_tokens = 100}, 3);
    check_every_kill(&(pack_options){.activations = saved_path}, 3);
    check_every_kill(&(pack_options){.calibration_tokens = 17 * TINY_CONTEXT + 5}, 9);
}

TEST(so_does_one_that_chooses_widths) {
    goal = (pack_goal){GOAL_BITS, 6};
    check_every_kill(&(pack_options){.save_activations = saved_path, .calibration_tokens = 100}, 3);
    goal = (pack_goal){0};
}

TEST(ctrl_c_keeps_the_partial_file_once_it_is_worth_keeping) {
    const pack_options options = {text_path, .calibration_tokens = 100};
    long whole = pack(RULES, &options);
    pack_until(1, SIGINT, &options);
    assert_false(path_exists(partial_path));
    pack_until(whole - 5, SIGINT, &options);
    pack_until(0, SIGINT, &options);
    assert_true(pack(RULES, &options) < whole / 2);
}

TEST(another_job_or_damage_starts_anew) {
    const pack_options options = {text_path, .calibration_tokens = 100},
                       shorter = {text_path, .calibration_tokens = 20};
    long whole = pack(RULES, &options);
    buffer packed = read_file(path);
    pack_until(whole - 1, SIGKILL, &shorter);
    assert_int_equal(pack(RULES, &options), whole);

    pack_until(whole - 5, SIGKILL, &options);
    flip_bit(partial_path, 40000, 0);
    assert_int_equal(pack(RULES, &options), whole);
    expect_contents(path, &packed);

    pack_until(whole - 5, SIGKILL, &options);
    tiny_model *changed = tiny_model_make(TINY_LLAMA);
    tiny_model_find(changed, "model.layers.0.mlp.down_proj.weight")->values[0] = 3;
    tiny_model_save(changed, folder, 1);
    assert_int_equal(pack(RULES, &options), whole);

    pack_until(whole - 5, SIGKILL, &options);
    pack("{}", &options);
    buffer_free(&packed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_killed_pack_resumes_to_the_same_bytes_from_each_source),
        cmocka_unit_test(so_does_one_that_chooses_widths),
        cmocka_unit_test(ctrl_c_keeps_the_partial_file_once_it_is_worth_keeping),
        cmocka_unit_test(another_job_or_damage_starts_anew),
    };
    return cmocka_run_group_tests(tests, make_model, NULL);
}
