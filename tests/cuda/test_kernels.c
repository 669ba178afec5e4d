/* Every kernel against the scalar reference. The same source runs on the stand-in and, from the bundle, on a GPU.
 * An argument, such as "*attention*", chooses among the tests. */
#include "common/half.h"
#include "format/decode.h"
#include "tests/cuda/variant.h"
#include "tests/support/backend_checks.h"
#include "tests/support/scratch.h"

#include <math.h>

#define FUSED "blas_tokens=9999"
#define BLAS "blas_tokens=1"

TEST(fused_kernel_takes_every_encoding) {
    use_variant(FORWARD, FUSED);
    check_every_encoding(cuda_backend_open, (const uint32_t[]){1, 11, 0});
    use_variant(REVERSED, FUSED ",stages=3,panels=2");
    check_every_encoding(cuda_backend_open, (const uint32_t[]){1, 5, 0});
}

TEST(fused_kernel_takes_every_fusion) {
    use_variant(FORWARD, FUSED ",panels=2");
    check_every_fusion(cuda_backend_open, (const uint32_t[]){1, 8, 17, 0});
    use_variant(REVERSED, FUSED ",panels=1");
    check_every_fusion(cuda_backend_open, (const uint32_t[]){1, 2, 9, 0});
}

TEST(fused_kernel_works_at_every_depth_of_its_ring) {
    static const char *const tunings[] = {"stages=1,panels=2", "stages=2,panels=4", "stages=3,panels=4", "panels=16"};
    const encoding *e = sample_encodings;
    for (size_t i = 0; i < 2 * COUNT_OF(tunings); i++) {
        use_variant(i % 2 ? REVERSED : FORWARD, tunings[i / 2]);
        check_projection(cuda_backend_open,
                         &(projection_case){{e[0], e[0]}, {17, 17}, 2300, 1, OUTPUT_GATE, .has_norm = true});
        check_projection(cuda_backend_open, &(projection_case){{e[6], e[2]}, {9, 9}, 2300, 3, .output = OUTPUT_GATE});
    }
}

/* A block's panels may come from several parts, which share a look-up table only if their levels are the same. */
TEST(fused_kernel_keeps_similar_parts_apart) {
    encoding nested = sample_encodings[2], wide = sample_encodings[0], narrow = wide;
    narrow.group = 96;
    use_variant(FORWARD, "panels=2");
    check_projection(cuda_backend_open, &(projection_case){{nested, nested, nested}, {300, 7, 40}, 256, .tokens = 1});
    check_projection(cuda_backend_open, &(projection_case){{wide, narrow}, {33, 33}, 520, 1, .output = OUTPUT_GATE});
    check_projection(cuda_backend_open, &(projection_case){{narrow, narrow}, {20, 50}, 520, .tokens = 4});
}

/* Several chunks of columns, of which groups of 96 straddle the ends. */
TEST(fused_kernel_takes_wide_matrices) {
    for (size_t e = 0; sample_encodings[e].bits; e++) {
        encoding stored = sample_encodings[e];
        if (e % 4 == 2 && stored.group) stored.group = 96;
        use_variant(e % 2 ? REVERSED : FORWARD, "panels=3");
        check_projection(cuda_backend_open, &(projection_case){{stored}, {40}, 4400, e % 3 ? 1 : 3, .has_norm = true});
    }
}

TEST(cublas_route_takes_every_encoding) {
    use_variant(FORWARD, BLAS);
    check_every_encoding(cuda_backend_open, (const uint32_t[]){6, 0});
    use_variant(REVERSED, BLAS ",blas_rows=16");
    check_every_encoding(cuda_backend_open, (const uint32_t[]){1, 0});
}

TEST(cublas_route_takes_every_fusion) {
    use_variant(FORWARD, "blas_rows=20");
    check_every_fusion(cuda_backend_open, (const uint32_t[]){70, 0});
    use_variant(REVERSED, BLAS);
    check_every_fusion(cuda_backend_open, (const uint32_t[]){5, 0});
}

TEST(both_routes_take_rounded_and_reordered_inputs) {
    use_variant(OVERLAPPING, "blas_tokens=6,blas_rows=32");
    check_every_input_form(cuda_backend_open, (const uint32_t[]){1, 6, 0});
    use_variant(REVERSED, FUSED);
    check_every_input_form(cuda_backend_open, (const uint32_t[]){3, 0});
}

TEST(neither_route_loses_a_nan) {
    use_variant(FORWARD, "blas_tokens=10");
    check_nan_is_not_lost(cuda_backend_open, (const uint32_t[]){1, 3, 10, 0});
}

enum { ROWS = 18, COLUMNS = 136 };

/* out = in * the file's one matrix, `batch` tokens at a time. */
static void multiply(const qfile *file, float in[][COLUMNS], float out[][ROWS], size_t tokens, uint32_t batch) {
    qerror err;
    const decoder_shape shape = {.layers = 1};
    backend *cuda = cuda_backend_open(&(backend_config){file, &shape, 1, .cache = CACHE_F16}, &err);
    assert_ok(cuda);
    float *inputs = cuda->ops->alloc(cuda, tokens * COLUMNS, &err),
          *outputs = cuda->ops->alloc(cuda, tokens * ROWS, &err);
    assert_ok(inputs && outputs);
    cuda->ops->upload(cuda, inputs, in[0], tokens * COLUMNS);
    const projection what = {.count = 1, .parts = {{.weight = qfile_find_tensor(file, "0")}}};
    for (size_t t = 0; t < tokens; t += batch)
        cuda->ops->project(cuda, &what, inputs + t * COLUMNS, outputs + t * ROWS, batch);
    cuda->ops->download(cuda, out[0], outputs, tokens * ROWS);
    assert_ok(cuda->ops->finish(cuda, &err));
    assert_that(!strstr(cuda->description, "slow"), "the fused kernel stood in for cuBLAS: %s", cuda->description);
    cuda->ops->destroy(cuda);
}

static qfile *one_matrix(encoding stored) {
    return random_matrices(scratch_path("one.qm"), &(matrix_request){stored, ROWS, COLUMNS}, 1);
}

/* Multiplies by `size` times the identity. The weights must come back to within `precision` of their row's largest. */
static void check_weights_come_back(encoding stored, float size, double precision) {
    float identity[COLUMNS][COLUMNS] = {{0}}, got[COLUMNS][ROWS], weights[COLUMNS];
    for (size_t i = 0; i < COLUMNS; i++)
        identity[i][i] = size;
    qfile *file = one_matrix(stored);
    multiply(file, identity, got, COLUMNS, COLUMNS);
    const qtensor *matrix = qfile_find_tensor(file, "0");
    for (uint32_t row = 0; row < ROWS; row++) {
        matrix_decode_row(&matrix->layout, qfile_data(file, matrix->offset), row, weights);
        double bound = precision * largest_magnitude(weights, COLUMNS);
        for (size_t i = 0; i < COLUMNS; i++)
            assert_that(fabs((double)got[i][row] / size - weights[i]) <= bound, "%s-%u: weight %u, %zu is %g, not %g",
                        code_kind_names[stored.codes], stored.bits, row, i, got[i][row] / size, weights[i]);
    }
    qfile_close(file);
}

/* The shared checks allow for 8-bit inputs, under which a wrong low bit or a lost second term could hide. Here the
 * bounds are two bf16 terms and one f16, which is also what a table's entries and a rotated input become, at sizes that
 * f16 cannot hold. */
TEST(weights_keep_their_precision_at_any_size_of_input) {
    for (size_t e = 0; sample_encodings[e].bits; e++) {
        encoding stored = sample_encodings[e];
        float size = e % 2 ? 0x1.01p70F : 0x1.01p-70F;
        use_variant(FORWARD, FUSED);
        check_weights_come_back(stored, size, stored.codes == CODES_TABLE || stored.rotated ? 0x1.01p-11 : 0x1p-15);
        use_variant(FORWARD, BLAS);
        check_weights_come_back(stored, size, encoding_is_float(stored) ? 0x1p-20 : 0x1.01p-11);
    }
}

TEST(a_token_gives_the_same_bits_alone_and_in_a_batch) {
    enum { TOKENS = 11 };
    float in[TOKENS][COLUMNS], alone[TOKENS][ROWS], together[TOKENS][ROWS];
    for (size_t i = 0; i < TOKENS * COLUMNS; i++)
        in[i / COLUMNS][i % COLUMNS] = sinf((float)i);
    for (size_t e = 0; sample_encodings[e].bits; e++) {
        qfile *file = one_matrix(sample_encodings[e]);
        use_variant(FORWARD, FUSED);
        multiply(file, in, alone, TOKENS, 1);
        use_variant(REVERSED, FUSED);
        multiply(file, in, together, TOKENS, TOKENS);
        assert_memory_equal(alone, together, sizeof alone);
        qfile_close(file);
    }
}

TEST(attention_takes_every_shape) {
    use_variant(FORWARD, "");
    check_every_attention(cuda_backend_open);
    use_variant(REVERSED, "slices=1");
    check_every_attention(cuda_backend_open);
}

TEST(attention_keeps_its_cache_as_it_grows) {
    use_variant(REVERSED, "");
    check_attention(
        cuda_backend_open,
        &(attention_case){1, 1, 10, 3, CACHE_F16, .batches = {{0, 255}, {255, 1}, {256, 1}, {250, 270}, {520, 1}}});
}

TEST(attention_takes_empty_slices_and_the_largest_tiles) {
    use_variant(FORWARD, "slices=35,slice_tiles=1");
    check_attention(cuda_backend_open, &(attention_case){2, 1, 40, 20, CACHE_F32, .batches = {{0, 40}, {40, 1}}});
    use_variant(REVERSED, "");
    check_attention(cuda_backend_open, &(attention_case){2, 1, 255, 127, CACHE_F32, .batches = {{0, 34}, {34, 1}}});
}

TEST(attention_merges_slices_of_every_cache) {
    for (cache_kind cache = 0; cache < CACHE_KINDS; cache++) {
        use_variant(cache % 2 ? REVERSED : FORWARD, "slices=3,slice_tiles=1");
        check_attention(cuda_backend_open,
                        &(attention_case){2, 1, 72, 0, cache, .batches = {{0, 128}, {128, 1}, {129, 40}, {169, 1}},
                                          .sequences = 2, .window = cache == CACHE_F32 ? 150 : 0});
    }
}

TEST(attention_takes_many_sequences) {
    use_variant(FORWARD, "");
    check_attention(cuda_backend_open, &(attention_case){1, 1, 8, 4, CACHE_F16, .batches = {{0, 2}, {2, 1}},
                                                         .sequences = MAX_JOB_SEQUENCES + 1});
}

TEST(embedding_takes_every_encoding) {
    use_variant(FORWARD, "");
    check_every_embedding(cuda_backend_open);
}

TEST(rows_are_normalized_and_blended) {
    use_variant(REVERSED, "");
    check_row_operations(cuda_backend_open);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fused_kernel_takes_every_encoding),
        cmocka_unit_test(fused_kernel_takes_every_fusion),
        cmocka_unit_test(fused_kernel_works_at_every_depth_of_its_ring),
        cmocka_unit_test(fused_kernel_keeps_similar_parts_apart),
        cmocka_unit_test(fused_kernel_takes_wide_matrices),
        cmocka_unit_test(cublas_route_takes_every_encoding),
        cmocka_unit_test(cublas_route_takes_every_fusion),
        cmocka_unit_test(both_routes_take_rounded_and_reordered_inputs),
        cmocka_unit_test(neither_route_loses_a_nan),
        cmocka_unit_test(weights_keep_their_precision_at_any_size_of_input),
        cmocka_unit_test(a_token_gives_the_same_bits_alone_and_in_a_batch),
        cmocka_unit_test(attention_takes_every_shape),
        cmocka_unit_test(attention_keeps_its_cache_as_it_grows),
        cmocka_unit_test(attention_takes_empty_slices_and_the_largest_tiles),
        cmocka_unit_test(attention_merges_slices_of_every_cache),
        cmocka_unit_test(attention_takes_many_sequences),
        cmocka_unit_test(embedding_takes_every_encoding),
        cmocka_unit_test(rows_are_normalized_and_blended),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
