/* What the fuzzers run: each target takes any bytes, hands them to one kind of parser, and uses whatever that accepts.
 * A refusal is in order. A crash, a leak or a broken promise is a finding. */
#pragma once

#include "common/json.h"
#include "runtime/tokenizer/span.h"
#include "runtime/tokenizer/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *name;
    void (*run)(span input);
} fuzz_target;

/* Ends with a NULL name. */
extern const fuzz_target fuzz_targets[];

/* The bytes of a .qm file, whose checksums are mended. */
void fuzz_container(span input);
/* Its sections as one JSON object, with "data" to be repeated through the tensors. */
void fuzz_model(span input);

/* The bytes of a safetensors or PyTorch file. */
void fuzz_weights_file(span input);
/* A checkpoint as JSON, in the form of tests/data/families and tests/data/fuzz/{import,activations}. */
void fuzz_checkpoint(span input);
void fuzz_rules(span input);

/* A folder's files as one JSON object. */
void fuzz_tokenizer_folder(span input);
void fuzz_tokenizer_model(span input);
void fuzz_tokenizer_section(span input);
void fuzz_template(span input);
void fuzz_calibration_text(span input);

/* For the targets. */

enum { MOST_WEIGHT_BYTES = 1 << 20 }; /* beyond this, they stop after the headers */

#define promise(condition, err) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "broken: %s (%s)\n", #condition, (err)->message); \
            abort(); \
        } \
    } while (0)

/* NULL unless the input is one. */
cJSON *parse_object(span input);

/* Appends a string as it is, and any other value as JSON. */
void append_value(buffer *out, const cJSON *value);

/* The path of the one folder that targets work in, which is emptied. */
const char *fresh_folder(void);

/* Returns the path, which lasts until the next fresh_folder(). NULL bytes write nothing. */
const char *put_file(const char *name, const void *bytes, size_t size);

/* Each member whose key can be a file's name. */
void put_files(const cJSON *files);

void use_tokenizer(tokenizer *encoder);

/* Describes, exports and runs a file. Returns whether it has a model that opens, or none. */
bool use_packed_file(const char *path, bool exports, qerror *err);
