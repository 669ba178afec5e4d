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
    METHOD_NF4,
} method;

/* A zeroed scheme is "none". */
typedef struct {
    method method;
    encoding encoding;
    bool awq; /* the method then works on rescaled columns, and clips each group */
} scheme;

#define DEFAULT_SCHEME "int4wo-64-hqq"

/* An unknown name is an error that suggests the nearest. */
bool scheme_parse(const char *name, scheme *out, qerror *err);

/* The one spelling that scheme_parse() reads back as this scheme. */
short_text scheme_name(scheme chosen);
bool scheme_equals(scheme a, scheme b);

/* Each changes one option, and fails if the scheme does not have it. */
bool scheme_set_group(scheme *chosen, uint32_t group, qerror *err);
bool scheme_set_hqq(scheme *chosen, bool hqq, qerror *err);
bool scheme_set_double_quant(scheme *chosen, bool double_quant, qerror *err);

/* What an embedding or output head of this width gets when the linear layers get `body`. */
scheme scheme_for_vocabulary(scheme body, uint32_t width);
