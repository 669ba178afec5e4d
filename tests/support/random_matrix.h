/* .qm files of random matrices, made byte by byte and not by any method. Every code occurs, and padding holds noise. */
#pragma once

#include "format/qfile.h"

/* Every kind of code and of scale, with groups that do and do not divide common widths. Ends with 0 bits. */
extern const encoding sample_encodings[];

typedef struct {
    encoding encoding;
    uint32_t rows, columns;
} matrix_request;

/* The file's tensors are in the order asked for, named "0", "1" and so on. Weights are of the order of 0.1. */
qfile *random_matrices(const char *path, const matrix_request *requests, size_t count);
