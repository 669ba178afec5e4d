/* A scheme is what a user asks for by name: a method of choosing codes, and the encoding that stores them. */
#pragma once

#include "common/text.h"
#include "format/encoding.h"

typedef enum {
    METHOD_KEEP, /* "none": the encoding follows from the source's dtype */
    METHOD_CAST,
    METHOD_SYMMETRIC,
    METHOD_MIN_MAX,
    METHOD_HQQ,
    METHOD_QUANTO, /* like METHOD_MIN_MAX, with a group that follows from the row's length */
    METHOD_NF4,
    METHOD_FP4,
    METHOD_MINIFLOAT,
    METHOD_CODEBOOK,
} method;

/* A zeroed scheme is "none". */
typedef struct {
    method method;
    encoding encoding;
    bool awq;               /* the method then works on rescaled columns, and clips each group */
    bool gptq;              /* it then feeds each column's error back to the others */
    bool covers_vocabulary; /* as a default, it is no wider there. That is no part of a tensor's scheme */
    bool is_open;           /* a search is to choose its bits and its group. That is no part of its name */
} scheme;

#define DEFAULT_SCHEME "codebook-4-32"

/* Also takes the names of scheme_aliases.h. An unknown name is an error that suggests the nearest. */
bool scheme_parse(const char *name, scheme *out, qerror *err);

/* The one spelling that scheme_parse() reads back as this scheme. */
short_text scheme_name(scheme chosen);
bool scheme_equals(scheme a, scheme b);

scheme scheme_codebook(uint32_t bits, uint32_t group);

static inline bool scheme_is_calibrated(scheme chosen) {
    return chosen.awq || chosen.gptq;
}

bool scheme_can_rotate(scheme chosen);

/* Each changes one option, and fails if the scheme does not have it. */
bool scheme_set_group(scheme *chosen, uint32_t group, qerror *err);
bool scheme_set_hqq(scheme *chosen, bool hqq, qerror *err);
bool scheme_set_double_quant(scheme *chosen, bool double_quant, qerror *err);
bool scheme_set_rotation(scheme *chosen, bool rotated, qerror *err);

/* The encoding of a matrix with this many columns. */
encoding scheme_encoding(scheme chosen, uint64_t columns);

/* What an embedding or output head of this width gets when the linear layers get `body`. */
scheme scheme_for_vocabulary(scheme body, uint32_t width);
