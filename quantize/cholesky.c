#include "quantize/cholesky.h"

#include "common/library.h"

#include <lapacke.h>
#include <stdlib.h>
#include <string.h>

/* OpenBLAS factors a tile this small on one thread. A strip of tiles shares one read of the columns before it. */
enum { TILE = 64, STRIP = 8 * TILE };

static typeof(LAPACKE_spotrf_work) *factor_tile;
static typeof(LAPACKE_strtri_work) *invert_tile;

bool cholesky_prepare(qerror *err) {
    const library_function functions[] = {{"LAPACKE_spotrf_work", &factor_tile}, {"LAPACKE_strtri_work", &invert_tile}};
    setenv("OPENBLAS_NUM_THREADS", "1", true); /* or it would start threads that are never used */
    return library_load("liblapacke.so.3", functions, COUNT_OF(functions), err) ||
           fail_in(err, "GPTQ needs LAPACKE, which \"make deps\" installs");
}

typedef struct {
    const host_math *math;
    float *values;
    size_t side, stride;
    float *below; /* room for a tile's columns */
} factorization;

/* Takes what the finished columns from `from` up to `first` explain out of the next `count`. */
static void update_columns(const factorization *job, size_t from, size_t first, size_t count) {
    float *row = job->values + first * job->stride;
    add_product(job->math, (product){job->side - first,
                                     first - from,
                                     count,
                                     {row + from, job->stride, false},
                                     {row + from, job->stride, true},
                                     row + first,
                                     job->stride,
                                     .subtracts = true,
                                     .lower_only = true});
}

/* To LAPACK, which goes by columns, our lower triangle is an upper one. */
static bool finish_columns(const factorization *job, size_t first, size_t count) {
    float *corner = job->values + first * job->stride + first, inverse[TILE][TILE] = {0};
    if (factor_tile(LAPACK_COL_MAJOR, 'U', (int)count, corner, (int)job->stride)) return false;
    for (size_t row = 0; row < count; row++)
        memcpy(inverse[row], corner + row * job->stride, (row + 1) * sizeof(float));
    if (invert_tile(LAPACK_COL_MAJOR, 'U', 'N', (int)count, inverse[0], TILE)) return false;

    size_t rows = job->side - first - count;
    float *under = corner + count * job->stride;
    for (size_t row = 0; row < rows; row++) {
        memcpy(job->below + row * TILE, under + row * job->stride, count * sizeof(float));
        memset(under + row * job->stride, 0, count * sizeof(float));
    }
    add_product(
        job->math,
        (product){
            rows, count, count, {job->below, TILE, false}, {inverse[0], TILE, true}, under, .out_stride = job->stride});
    return true;
}

bool cholesky(const host_math *math, float *matrix, size_t side, size_t stride) {
    factorization job = {math, .side = side, stride, must_resize(NULL, side * TILE, sizeof(float))};
    job.values = matrix;
    bool ok = true;
    for (size_t first = 0; ok && first < side; first += TILE) {
        if (first % STRIP == 0) update_columns(&job, 0, first, MIN_OF(STRIP, side - first));
        update_columns(&job, first - first % STRIP, first, MIN_OF(TILE, side - first));
        ok = finish_columns(&job, first, MIN_OF(TILE, side - first));
    }
    free(job.below);
    return ok;
}
