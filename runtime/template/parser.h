/* The syntax tree of a template, and the parser that builds it. */
#pragma once

#include "runtime/template/lexer.h"
#include "runtime/template/operators.h"

/* Beside each kind stand the fields that it uses. A plural is a chain through `next`; brackets mark what may be NULL.
 */
typedef enum {
    NODE_LITERAL,     /* content */
    NODE_NAME,        /* content */
    NODE_LIST,        /* a: items */
    NODE_TUPLE,       /* a: items */
    NODE_DICT,        /* a: keys and values in turn */
    NODE_ATTRIBUTE,   /* a.content */
    NODE_INDEX,       /* a[b] */
    NODE_SLICE,       /* a[[b]:[c]:[d]] */
    NODE_CALL,        /* a(b: arguments) */
    NODE_FILTER,      /* a | content(b: arguments) */
    NODE_TEST,        /* a is content(b: arguments) */
    NODE_KEYWORD,     /* content=a, among arguments; content[=a], as a macro's parameter */
    NODE_SIGN,        /* a, times content: 1 or -1 */
    NODE_NOT,         /* not a */
    NODE_AND,         /* a and b */
    NODE_OR,          /* a or b */
    NODE_BINARY,      /* a op b */
    NODE_COMPARISONS, /* a, then b: binary nodes without their a, as in `1 < x < 3` */
    NODE_CONDITIONAL, /* b if a [else c] */
    NODE_CAPTURE,     /* the output of a: statements */

    NODE_PRINT,    /* {{ a }}, and plain text */
    NODE_IF,       /* a: branches */
    NODE_BRANCH,   /* [if a] b: statements */
    NODE_FOR,      /* for a in b [if c], d: statements, else e: statements */
    NODE_SET,      /* set a = b */
    NODE_MACRO,    /* macro content(a: parameters) b: statements */
    NODE_BREAK,    /* nothing */
    NODE_CONTINUE, /* nothing */
} node_kind;

typedef struct node node;

struct node {
    node_kind kind;
    operation op;
    unsigned line;
    value content;
    node *a, *b, *c, *d, *e, *next;
};

/* The template's statements; NULL if it has none. */
node *template_parse_tokens(context *cx, const token *tokens);
