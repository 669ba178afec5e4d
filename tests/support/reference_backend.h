/* The scalar reference of every operation, in double precision and written to be read. All back ends are held to it. */
#pragma once

#include "runtime/backend.h"

/* Its memory is the host's, and its cache holds exact floats, or under CACHE_INT8 floats that were rounded as that
 * says. */
backend *reference_backend_open(const backend_config *config, qerror *err);

/* The pieces of its project(), from which the checks also derive their error bounds. */
void reference_normalize(const decoder_shape *shape, norm_vectors norm, const float *row, size_t columns, double *out);
double reference_activate(activation function, double x);
