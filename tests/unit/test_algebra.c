/* Products, factorizations and rotations, each against its definition. */
#include "common/random.h"
#include "format/rotation.h"
#include "quantize/cholesky.h"
#include "quantize/covariance.h"
#include "tests/support/check.h"
#include "tests/support/tiny_model.h"

#include <math.h>

static const host_math *math;
static arena memory;
static random_state seed = {1};

static int set_up(void **) {
    qerror err;
    math = host_math_choose(&err);
    return !math || !cholesky_prepare(&err);
}

static float *random_floats(size_t count) {
    float *values = arena_alloc(&memory, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_normal(&seed);
    return values;
}

static operand random_operand(size_t rows, size_t columns, bool transposed) {
    size_t stride = (transposed ? rows : columns) + random_below(&seed, 5);
    return (operand){random_floats(stride * (transposed ? columns : rows)), stride, transposed};
}

static double element(operand matrix, size_t row, size_t column) {
    return matrix.values[matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column];
}

TEST(a_product_is_the_sum_of_its_terms_in_any_shape) {
    for (unsigned trial = 0; trial < 16; trial++) {
        size_t rows = 1 + random_below(&seed, 300), depth = 1 + random_below(&seed, 300),
               columns = 1 + random_below(&seed, 200);
        product job = {rows,
                       depth,
                       columns,
                       random_operand(rows, depth, trial & 1),
                       random_operand(depth, columns, trial & 2),
                       random_floats(rows * (columns + 1)),
                       columns + 1,
                       trial & 4,
                       trial & 8};
        size_t bytes = rows * job.out_stride * sizeof(float);
        const float *before = memcpy(arena_alloc(&memory, bytes, 1), job.out, bytes);
        add_product(math, job);
        for (size_t r = 0; r < rows; r++)
            for (size_t c = 0; c <= (job.lower_only ? MIN_OF(r, columns) : columns); c++) {
                double sum = 0;
                for (size_t k = 0; c < columns && k < depth; k++)
                    sum += element(job.left, r, k) * element(job.right, k, c);
                size_t at = r * job.out_stride + c;
                assert_that(fabs(job.out[at] - before[at] - (job.subtracts ? -sum : sum)) < 1e-3,
                            "trial %u at %zu, %zu", trial, r, c);
            }
        arena_free(&memory);
    }
}

TEST(a_covariance_and_its_factor_give_back_the_tokens_products) {
    enum { CHANNELS = 590, TOKENS = 700 }; /* more than a strip of tiles, and than wait at once */
    qerror err;
    covariance sums;
    const float *tokens = random_floats(TOKENS * CHANNELS);
    assert_ok(covariance_open(&sums, CHANNELS, &err));
    covariance_add(&sums, math, tokens, 3);
    covariance_add(&sums, math, tokens + 3 * CHANNELS, TOKENS - 3);
    covariance_finish(&sums, math);
    size_t bytes = CHANNELS * sums.stride * sizeof(float);
    float *factor = memcpy(arena_alloc(&memory, bytes, 1), sums.values, bytes);
    assert_true(cholesky(math, factor, CHANNELS, sums.stride));
    for (size_t trial = 0; trial < 5000; trial++) {
        size_t i = random_below(&seed, CHANNELS), j = random_below(&seed, CHANNELS);
        double expected = 0, rebuilt = 0;
        for (size_t t = 0; t < TOKENS; t++)
            expected += (double)tokens[t * CHANNELS + i] * tokens[t * CHANNELS + j];
        for (size_t k = 0; k <= MIN_OF(i, j); k++)
            rebuilt += (double)factor[i * sums.stride + k] * factor[j * sums.stride + k];
        assert_that(fabs(covariance_row(&sums, i)[j] - expected) < 0.01 && fabs(rebuilt - expected) < 0.01, "%zu, %zu",
                    i, j);
    }
    covariance_row(&sums, 580)[580] = 1;
    assert_false(cholesky(math, sums.values, CHANNELS, sums.stride));
    covariance_free(&sums);
    arena_free(&memory);
}

/* Sylvester's matrix has the sign of the parity of the bits that a row and a column share. */
TEST(a_rotation_is_hadamards_on_each_block_and_can_be_undone) {
    static const size_t lengths[] = {1, 2, 7, 128, 255, 576};
    for (const size_t *length = lengths; length < lengths + COUNT_OF(lengths); length++) {
        const float *row = random_floats(*length);
        float *rotated = memcpy(arena_alloc(&memory, *length, sizeof *row), row, *length * sizeof *row);
        rotate_row(rotated, *length);
        for (size_t first = 0, size = ROTATION_COLUMNS; first < *length; first += size) {
            while (first + size > *length)
                size /= 2;
            for (size_t i = 0; i < size; i++) {
                double sum = 0;
                for (size_t j = 0; j < size; j++)
                    sum +=
                        __builtin_parityl(i & j) == (int)ROTATION_FLIPS(first + j) ? row[first + j] : -row[first + j];
                assert_that(fabs(rotated[first + i] - sum / sqrt((double)size)) < 1e-5, "%zu of %zu", first + i,
                            *length);
            }
        }
        unrotate_row(rotated, *length);
        for (size_t i = 0; i < *length; i++)
            assert_true(fabsf(rotated[i] - row[i]) < 1e-5F);
    }
    arena_free(&memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_product_is_the_sum_of_its_terms_in_any_shape),
        cmocka_unit_test(a_covariance_and_its_factor_give_back_the_tokens_products),
        cmocka_unit_test(a_rotation_is_hadamards_on_each_block_and_can_be_undone),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
