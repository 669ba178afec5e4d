/* Calls of built-ins, and the look-up of attributes. */
#include "runtime/template/builtins.h"

#include "runtime/template/operators.h"

#include <string.h>

/* Python's attributes hide a dict's keys and make `x.name` defined, so those that we lack must be known as well. */
typedef struct {
    const builtin *methods;
    const char *unsupported;
    const char *forbidden; /* they would change the value, so Jinja's sandbox makes them undefined */
} attribute_names;

#define INTEGER_ATTRIBUTES \
    "as_integer_ratio bit_count bit_length conjugate denominator from_bytes imag numerator real to_bytes"

static const attribute_names attributes[VALUE_FUNCTION + 1] = {
    [VALUE_BOOL] = {.unsupported = INTEGER_ATTRIBUTES},
    [VALUE_INT] = {.unsupported = INTEGER_ATTRIBUTES},
    [VALUE_FLOAT] = {.unsupported = "as_integer_ratio conjugate fromhex hex imag is_integer real"},
    [VALUE_STRING] =
        {template_string_methods,
         .unsupported = "casefold center encode expandtabs format_map index isalnum isalpha isascii isdecimal isdigit "
                        "isidentifier islower isnumeric isprintable isspace istitle isupper ljust maketrans partition "
                        "rfind rindex rjust rpartition rsplit swapcase translate zfill"},
    [VALUE_LIST] = {NULL, "copy count index", "append clear extend insert pop remove reverse sort"},
    [VALUE_TUPLE] = {.unsupported = "count index"},
    [VALUE_RANGE] = {.unsupported = "count index start step stop"},
    [VALUE_VIEW] = {.unsupported = "isdisjoint mapping"},
    [VALUE_GENERATOR] = {.unsupported = "close gi_running gi_suspended gi_yieldfrom send throw"},
    [VALUE_DICT] = {template_dict_methods, "copy fromkeys", "clear pop popitem setdefault update"},
    [VALUE_MACRO] = {.unsupported = "arguments caller catch_kwargs catch_varargs explicit_caller name"},
    [VALUE_FUNCTION] = {.unsupported = "fromkeys"},
};

static bool is_listed(context *cx, value name, const char *words) {
    for (; words && *words; words += *words == ' ') {
        value word = value_string(words, strcspn(words, " "));
        if (value_equal(cx, word, name)) return true;
        words += word.size;
    }
    return false;
}

const builtin *builtin_find(context *cx, const builtin *table, value name) {
    for (const builtin *row = table; row && row->name; row++) {
        context_spend(cx, 1);
        if (value_is_word(name, row->name)) return row;
    }
    return NULL;
}

value builtin_run(context *cx, const builtin *row, value subject, call_arguments arguments) {
    builtin_call call = {.subject = subject, .rest = arguments, .variant = row->variant};
    size_t keywords_used = 0;
    for (size_t i = 0; i < BUILTIN_MAX_PARAMETERS && row->parameters[i]; i++) {
        if (call.rest.positional.size) {
            call.args[i] = *call.rest.positional.items++;
            call.rest.positional.size--;
            continue;
        }
        call.args[i] = dict_get(cx, arguments.keywords, value_text(row->parameters[i]));
        if (call.args[i].kind != VALUE_ABSENT)
            keywords_used++;
        else if (i < row->required)
            context_fail(cx, "'%s' needs the argument '%s'", row->name, row->parameters[i]);
    }
    if (!row->variadic && (call.rest.positional.size || keywords_used < arguments.keywords.size / 2))
        context_fail(cx, "'%s' is not supported with these arguments", row->name);
    context_enter(cx); /* map and select call built-ins in turn */
    value result = row->run(cx, &call);
    context_leave(cx);
    return result;
}

static const builtin *need_row(context *cx, const builtin *table, const char *sort, value name) {
    const builtin *row = builtin_find(cx, table, value_need(cx, name, VALUE_STRING));
    if (!row) context_fail(cx, "the %s '%.*s' is not supported", sort, SHOWN(name));
    return row;
}

value builtin_filter(context *cx, value name, value subject, call_arguments arguments) {
    return builtin_run(cx, need_row(cx, template_filters, "filter", name), subject, arguments);
}

value builtin_test(context *cx, value name, value subject, call_arguments arguments) {
    return builtin_run(cx, need_row(cx, template_tests, "test", name), subject, arguments);
}

static value bound(context *cx, const builtin *row, value receiver) {
    value function = value_wrap(cx, VALUE_FUNCTION, receiver);
    function.function = row;
    return function;
}

value builtin_function(context *cx, value name) {
    if (is_listed(cx, name, "cycler joiner lipsum"))
        context_fail(cx, "the function '%.*s' is not supported", SHOWN(name));
    const builtin *row = builtin_find(cx, template_functions, name);
    return row ? bound(cx, row, value_none()) : value_undefined(name);
}

/* Python's getattr(); may be absent. */
static value own_attribute(context *cx, value subject, value name) {
    if (name.kind != VALUE_STRING) return value_empty(VALUE_ABSENT);
    if (subject.kind == VALUE_NAMESPACE) return dict_get(cx, *subject.inner, name);
    const attribute_names *names = &attributes[subject.kind];
    const builtin *method = builtin_find(cx, names->methods, name);
    if (method) return bound(cx, method, subject);
    if (is_listed(cx, name, names->unsupported) || (name.size > 2 && memcmp(name.bytes, "__", 2) == 0))
        context_fail(cx, "the attribute '%.*s' of %s is not supported", SHOWN(name), value_kind_name(subject));
    return is_listed(cx, name, names->forbidden) ? value_undefined(name) : value_empty(VALUE_ABSENT);
}

static void need_members(context *cx, value subject) {
    if (subject.kind == VALUE_UNDEFINED || subject.kind == VALUE_MARKUP || subject.kind == VALUE_LOOP)
        value_refuse(cx, subject, "something with attributes or items");
}

value value_attribute(context *cx, value subject, value name) {
    need_members(cx, subject);
    value found = own_attribute(cx, subject, name);
    if (found.kind == VALUE_ABSENT) found = value_index(cx, subject, name);
    return value_or(found, value_undefined(name));
}

value value_subscript(context *cx, value subject, value key) {
    need_members(cx, subject);
    value found = value_index(cx, subject, key);
    if (found.kind == VALUE_ABSENT) found = own_attribute(cx, subject, key);
    return value_or(found, value_undefined(key));
}
