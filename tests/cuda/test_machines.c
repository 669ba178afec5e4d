/* The back end on machines that only the stand-in can be at will: unfit, full, or failing. */
#include "tests/cuda/variant.h"
#include "tests/support/backend_checks.h"
#include "tests/support/scratch.h"

enum { WIDTH = 32, TOKENS = 3 };

static const decoder_shape SHAPE = {
    .layers = 1, .vocabulary = WIDTH, .heads = 2, .kv_heads = 1, .head_size = 8, .rope_pairs = 4};

static qfile *matrix_file(uint32_t rows, uint32_t columns) {
    matrix_request request = {encoding_of_floats(CODES_F32), rows, columns};
    return random_matrices(scratch_path("matrix.qm"), &request, 1);
}

static backend *open_on(const qfile *file, qerror *err) {
    return cuda_backend_open(&(backend_config){file, &SHAPE, MAX_CONTEXT, .cache = CACHE_F32}, err);
}

/* Every operation, by both routes if the tuning sends TOKENS to cuBLAS. Then steps: plain, recorded and replayed. */
static bool run_operations(backend *cuda, const qfile *file, uint32_t position, qerror *err) {
    const backend_ops *ops = cuda->ops;
    float *a = ops->alloc(cuda, TOKENS * WIDTH, err), *b = a ? ops->alloc(cuda, TOKENS * WIDTH, err) : NULL;
    if (!b) return false;
    const projection what = {.count = 1, .parts = {{.weight = qfile_find_tensor(file, "0")}}};
    float result[WIDTH];
    ops->begin(cuda, &(token_batch){(const int32_t[TOKENS]){0}, TOKENS, position, .sequences = 1});
    ops->embed(cuda, what.parts[0].weight, NULL, a);
    ops->project(cuda, &what, a, b, TOKENS);
    ops->attend(cuda, &(attention_form){.rope = NO_ROPE}, 0, b, a);
    ops->project(cuda, &what, a, b, 1);
    ops->download(cuda, result, b, WIDTH);
    for (uint32_t step = 0; step < 3; step++) {
        ops->begin(cuda, &(token_batch){(const int32_t[]){0}, 1, position + TOKENS + step, .sequences = 1});
        if (ops->replay(cuda, 0)) continue;
        ops->project(cuda, &what, a, b, 1);
        ops->attend(cuda, &(attention_form){.rope = NO_ROPE}, 0, b, a);
        ops->end_pass(cuda);
    }
    ops->pick(cuda, &(token_draw){b, .choices = WIDTH, .gaps = (const int32_t[]){0}, .gap_count = 1}, 1);
    return ops->finish(cuda, err);
}

static bool open_and_run(const qfile *file, uint32_t position, qerror *err) {
    backend *cuda = open_on(file, err);
    bool ok = cuda && run_operations(cuda, file, position, err);
    if (cuda) cuda->ops->destroy(cuda);
    assert_int_equal(standin_seen.resources, 0);
    return ok;
}

TEST(says_why_a_machine_is_unfit) {
    qerror err;
    use_variant(FORWARD, "");
    assert_ok(cuda_is_available(&err));
    standin_settings.major = 7;
    standin_settings.minor = 5;
    assert_fails(cuda_is_available(&err), "is sm_75, and the CUDA back end needs sm_80");
    standin_settings.devices = 0;
    assert_fails(cuda_is_available(&err), "shows no GPU");
    standin_settings.driver_version = 12040;
    assert_fails(cuda_is_available(&err), "supports CUDA 12.4, and this build needs 13");
    standin_settings.driver_version = 0;
    assert_fails(cuda_is_available(&err), "no NVIDIA driver");
    assert_fails(open_on(NULL, &err), "no NVIDIA driver");
}

TEST(too_little_memory_is_an_error_with_both_numbers) {
    qerror err;
    use_variant(FORWARD, "");
    standin_settings.memory_bytes = 1500000;
    qfile *file = matrix_file(1024, 512);
    assert_fails(open_and_run(file, 0, &err), "for the weights: 2.1 MB needed");
    assert_contains(err.message, "has 1.5 MB free");
    assert_contains(err.message, "--device cpu");
    qfile_close(file);

    file = matrix_file(WIDTH, WIDTH);
    assert_ok(open_and_run(file, 0, &err));
    assert_fails(open_and_run(file, 30000, &err), "for the cache of keys and values: 2.1 MB needed");
    qfile_close(file);
}

TEST(a_crash_in_any_call_is_an_error_and_leaks_nothing) {
    qfile *file = matrix_file(WIDTH, WIDTH);
    long call = 0;
    for (bool crashed = true; crashed;) {
        qerror err;
        use_variant(FORWARD, "blas_tokens=2");
        standin_settings.calls_to_crash = ++call;
        backend *cuda = open_on(file, &err);
        bool ok = cuda && run_operations(cuda, file, 0, &err);
        crashed = standin_seen.crashed;
        assert_that(ok != crashed, "the crash in call %ld went unreported", call);
        if (crashed) assert_contains(err.message, "the device has crashed");
        if (cuda && crashed) assert_fails(cuda->ops->finish(cuda, &err), "the device has crashed");
        if (cuda) cuda->ops->destroy(cuda);
        assert_int_equal(standin_seen.resources, 0);
    }
    assert_true(standin_seen.products > 0 && standin_seen.replays == 2 && call > (long)standin_seen.launches);
    qfile_close(file);
}

/* The stand-in would report the old cache's use. */
TEST(a_graph_does_not_outlive_its_cache) {
    qerror err;
    use_variant(FORWARD, "");
    qfile *file = matrix_file(WIDTH, WIDTH);
    assert_ok(open_and_run(file, 256 - TOKENS - 2, &err));
    assert_int_equal(standin_seen.replays, 1);
    qfile_close(file);
}

TEST(prompts_are_multiplied_as_bytes_where_the_chip_can) {
    const encoding int8 = {CODES_UNIFORM, 4, SCALES_BF16, .inputs = INPUTS_INT8};
    const encoding float8 = {CODES_MINIFLOAT, 8, SCALES_BF16, .inputs = INPUTS_FLOAT8};
    for (int minor = 6; minor <= 9; minor += 3) {
        use_variant(FORWARD, "blas_tokens=2");
        standin_settings.minor = minor;
        check_projection(cuda_backend_open, &(projection_case){{int8}, {20}, 100, .tokens = 3});
        check_projection(cuda_backend_open, &(projection_case){{float8}, {20}, 100, .tokens = 3});
        assert_int_equal(standin_seen.byte_products, minor == 9 ? 2 : 1);
    }
}

TEST(long_prompts_work_without_cublas) {
    qerror err;
    use_variant(FORWARD, "blas_tokens=2");
    standin_settings.has_cublas = false;
    check_projection(cuda_backend_open, &(projection_case){{sample_encodings[0]}, {20}, 100, .tokens = 70});
    assert_int_equal(standin_seen.products, 0);

    qfile *file = matrix_file(WIDTH, WIDTH);
    backend *cuda = open_on(file, &err);
    assert_ok(cuda && run_operations(cuda, file, 0, &err));
    assert_contains(cuda->description, "slow on long prompts: libcublas.so.13 could not be loaded");
    cuda->ops->destroy(cuda);
    qfile_close(file);
}

/* Several pieces for each reader, the last one short; and the launchers' choices for a device of an H100's size. */
TEST(a_large_matrix_arrives_whole_on_a_large_device) {
    use_variant(OVERLAPPING, "");
    standin_settings.multiprocessors = 132;
    standin_settings.shared_bytes = 227 << 10;
    check_projection(cuda_backend_open, &(projection_case){{encoding_of_floats(CODES_F32)}, {830}, 4096, .tokens = 1});
    check_attention(cuda_backend_open, &(attention_case){8, 2, 128, 64, CACHE_F16, .batches = {{0, 34}, {34, 1}}});
}

TEST(a_wrong_tuning_is_an_error) {
    static const char *const cases[][2] = {
        {"panels=17", "panels must be a number from 1 to 16"},
        {"stages=2,slices=-1", "slices must be a number from 1 to 64"},
        {"panels=2x", "panels must be a number"},
        {"panel=2,stages=2", "QPACK_CUDA_TUNING: \"panel=2\" is not NAME=NUMBER"},
        {"panels", "\"panels\" is not NAME=NUMBER"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        qerror err;
        use_variant(FORWARD, cases[i][0]);
        assert_fails(open_on(NULL, &err), cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(says_why_a_machine_is_unfit),
        cmocka_unit_test(too_little_memory_is_an_error_with_both_numbers),
        cmocka_unit_test(a_crash_in_any_call_is_an_error_and_leaks_nothing),
        cmocka_unit_test(a_graph_does_not_outlive_its_cache),
        cmocka_unit_test(prompts_are_multiplied_as_bytes_where_the_chip_can),
        cmocka_unit_test(long_prompts_work_without_cublas),
        cmocka_unit_test(a_large_matrix_arrives_whole_on_a_large_device),
        cmocka_unit_test(a_wrong_tuning_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
