/* What each tensor of a file is to the loaders of other libraries, as the decoder section tells. */
#pragma once

#include "format/qfile.h"

typedef enum {
    EXPORT_OUTSIDE, /* not in the decoder, so that its kind of module is unknown: a vision tower's, say */
    EXPORT_VALUES,  /* embeddings, a tied head, norms and biases */
    EXPORT_SIDE,    /* routers and the embedding's projections, which may be linear modules but are kept in floats */
    EXPORT_HEAD,
    EXPORT_LINEAR,
    EXPORT_EXPERT,
} export_role;

typedef struct {
    export_role role;
    const qtensor *first_of_stack; /* of the matrices that read the same input; NULL for what is in no stack */
} tensor_use;

/* Fills one zeroed entry for each tensor. Fails for a model that no loader of quantized checkpoints would open. */
bool export_find_roles(const qfile *file, tensor_use *uses, qerror *err);
