/* What a template can call: filters, tests, functions and methods. Each is a row of a table. */
#pragma once

#include "runtime/template/value.h"

enum { BUILTIN_MAX_PARAMETERS = 4 };

typedef struct {
    value positional; /* a tuple */
    value keywords;   /* a dict */
} call_arguments;

typedef struct {
    value subject;                      /* what is filtered or tested, or a method's receiver */
    value args[BUILTIN_MAX_PARAMETERS]; /* by parameter; absent where not given */
    call_arguments rest;                /* what a variadic built-in got beyond its parameters */
    int variant;
} builtin_call;

typedef struct builtin {
    const char *name; /* NULL ends a table */
    value (*run)(context *cx, const builtin_call *call);
    size_t required;
    const char *parameters[BUILTIN_MAX_PARAMETERS];
    int variant; /* tells apart the rows that share `run` */
    bool variadic;
} builtin;

extern const builtin template_filters[], template_tests[], template_functions[];
extern const builtin template_string_methods[], template_dict_methods[];

const builtin *builtin_find(context *cx, const builtin *table, value name); /* or NULL */
value builtin_run(context *cx, const builtin *row, value subject, call_arguments arguments);

value builtin_filter(context *cx, value name, value subject, call_arguments arguments);
value builtin_test(context *cx, value name, value subject, call_arguments arguments);

/* The global function `name`, or an undefined value. */
value builtin_function(context *cx, value name);

/* `subject.name` and `subject[key]`. Each falls back on the other, and then on an undefined value. */
value value_attribute(context *cx, value subject, value name);
value value_subscript(context *cx, value subject, value key);
