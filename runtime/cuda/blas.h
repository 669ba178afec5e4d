/* Projections of long batches: the weights are unpacked to f16, some rows at a time, and cuBLAS multiplies them. */
#pragma once

#include "runtime/cuda/gpu.h"

typedef struct blas_route blas_route;

/* Loads cuBLAS, which the program is not linked against. `device` must outlive the route. */
blas_route *blas_open(gpu *device, qerror *err);
void blas_close(blas_route *route);

/* `condition` is NULL, or is to make the job's input first. */
bool blas_project(blas_route *route, const projection_job *job, const condition_job *condition, qerror *err);
