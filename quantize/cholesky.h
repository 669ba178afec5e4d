/* The Cholesky factorization, in a fixed order of tiles so that it does not depend on the number of threads. */
#pragma once

#include "quantize/product.h"

/* Loads LAPACKE. It must have succeeded before the function below is called. */
bool cholesky_prepare(qerror *err);

/* Replaces the lower triangle of A by the L of A = L Lᵀ, and spoils the rest. False unless A is positive definite. */
bool cholesky(const host_math *math, float *matrix, size_t side, size_t stride);
