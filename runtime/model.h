/* A packed model, built from a file's index alone. It is immutable: all that changes belongs to a session. */
#pragma once

#include "format/decoder.h"
#include "format/qfile.h"

typedef struct {
    qfile *file;
    decoder network;
    size_t idle_tensors; /* the file's last ones, which text does not need: a vision tower's, say */
} model;

/* Fails on a file whose family qpack could store but not describe. Close it either way. */
bool model_open(model *self, const char *path, qerror *err);
void model_close(model *self);

/* The bytes of weights that one decoded token reads. */
uint64_t model_bytes_per_token(const model *self);
