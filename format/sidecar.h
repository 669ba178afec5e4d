/* The small files of a checkpoint that a .qm file carries unchanged, so that an export is a whole folder again. */
#pragma once

typedef struct {
    const char *name;
    bool repeats_tokenizer_json; /* and so is left out where that file exists */
} sidecar;

/* Ends with a NULL name. An export writes these names and no others. */
extern const sidecar sidecars[];
