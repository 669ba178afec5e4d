/* Cuts a template into tokens, and applies Jinja's white space control with trim_blocks and lstrip_blocks on. */
#pragma once

#include "runtime/template/value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,   /* outside the tags */
    TOKEN_SYMBOL, /* an operator, a bracket, or one of {{ }} {% %} */
    TOKEN_NAME,
    TOKEN_LITERAL, /* a string or a number */
} token_kind;

typedef struct token {
    token_kind kind;
    unsigned line;
    value content; /* the spelling, or what a literal stands for */
    struct token *next;
} token;

/* The first of a chain of tokens that ends with TOKEN_END. They do not borrow the source. */
const token *template_lex(context *cx, const char *source, size_t size);
