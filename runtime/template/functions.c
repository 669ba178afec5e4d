/* The global functions, and the tests that follow `is`. */
#include "runtime/template/builtins.h"

#include "runtime/template/characters.h"
#include "runtime/template/operators.h"
#include "runtime/template/print.h"

#include <string.h>
#include <time.h>

static value make_range(context *cx, const builtin_call *call) {
    bool has_start = call->args[1].kind != VALUE_ABSENT;
    int64_t start = has_start ? value_need_integer(cx, call->args[0]) : 0;
    int64_t stop = value_need_integer(cx, call->args[has_start]);
    int64_t step = value_need_integer(cx, value_or(call->args[2], value_int(1)));
    if (step == 0) context_fail(cx, "the step of a range is zero");
    uint64_t count = range_length(start, stop, step);
    if (count > TEMPLATE_MAX_RANGE) context_fail(cx, "a range has more than %d items", TEMPLATE_MAX_RANGE);
    context_spend(cx, count);
    value range = {.kind = VALUE_RANGE, .size = count, .items = context_alloc(cx, count * sizeof(value))};
    for (size_t i = 0; i < count; i++)
        range.items[i] = value_int(i ? range.items[i - 1].integer + step : start);
    return range;
}

static void dict_update(context *cx, value *dict, value source) {
    if (source.kind == VALUE_UNDEFINED) value_refuse(cx, source, "a dict");
    value pairs = source.kind == VALUE_DICT ? dict_list(cx, source, DICT_PAIRS) : value_items(cx, source);
    for (size_t i = 0; i < pairs.size; i++) {
        value pair = value_items(cx, pairs.items[i]);
        if (pair.size != 2) context_fail(cx, "expected a key and a value, found %zu items", pair.size);
        dict_set(cx, dict, pair.items[0], pair.items[1]);
    }
}

static value make_dict(context *cx, const builtin_call *call) {
    value dict = value_empty(VALUE_DICT), sources = call->rest.positional;
    if (sources.size > 1) context_fail(cx, "a dict or namespace takes one positional argument at most");
    if (sources.size) dict_update(cx, &dict, sources.items[0]);
    dict_update(cx, &dict, call->rest.keywords);
    return dict;
}

static value make_namespace(context *cx, const builtin_call *call) {
    value namespace = value_wrap(cx, VALUE_NAMESPACE, value_empty(VALUE_DICT)), initial = make_dict(cx, call);
    for (size_t i = 0; i < initial.size; i += 2)
        namespace_set(cx, namespace, initial.items[i], initial.items[i + 1]);
    return namespace;
}

static value raise_exception(context *cx, const builtin_call *call) {
    value message = value_to_string(cx, call->args[0]);
    context_fail(cx, "the template says: %.*s", SHOWN(message));
}

/* Appends one field of the time, and returns the size of its directive. Python treats those left out in its own way. */
static size_t append_time_field(context *cx, value *out, value rest, const struct tm *now) {
    size_t size = rest.size > 1 && rest.bytes[1] == '-' ? 3 : 2;
    if (size > rest.size || !rest.bytes[size - 1] || !strchr("aAbBcdDeFGhHIjmMpRSTuUVwWxXyY%", rest.bytes[size - 1]))
        context_fail(cx, "strftime_now: the directive at '%.*s' is not supported", SHOWN(rest));
    char directive[4] = "", field[64];
    memcpy(directive, rest.bytes, size);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    string_append(cx, out, value_string(field, strftime(field, sizeof field, directive, now)));
#pragma GCC diagnostic pop
    return size;
}

static value strftime_now(context *cx, const builtin_call *call) {
    value format = value_need(cx, call->args[0], VALUE_STRING), out = value_text("");
    time_t seconds = time(NULL);
    struct tm now;
    if (!localtime_r(&seconds, &now)) context_fail(cx, "strftime_now: the local time is unknown");
    size_t from = 0;
    for (size_t at; (at = string_find(cx, format, from, value_text("%"))) != SIZE_MAX;) {
        string_append(cx, &out, string_part(format, from, at));
        from = at + append_time_field(cx, &out, string_part(format, at, format.size), &now);
    }
    string_append(cx, &out, string_part(format, from, format.size));
    return out;
}

const builtin template_functions[] = {
    {"dict", make_dict, .variadic = true},
    {"namespace", make_namespace, .variadic = true},
    {"raise_exception", raise_exception, 1, .parameters = {"message"}},
    {"range", make_range, 1, .parameters = {"start", "stop", "step"}},
    {"strftime_now", strftime_now, 1, .parameters = {"format"}},
    {0},
};

#define KIND(name) (1 << VALUE_##name)

enum {
    TEXT_KINDS = KIND(STRING) | KIND(MARKUP),
    /* Python asks only for a length and subscripts, which an undefined value claims to have. */
    SEQUENCE_KINDS = TEXT_KINDS | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT) | KIND(UNDEFINED),
};

static value is_of_kind(context *, const builtin_call *call) {
    return value_bool(call->variant >> call->subject.kind & 1);
}

static value is_boolean_constant(context *, const builtin_call *call) {
    return value_bool(call->subject.kind == VALUE_BOOL && call->subject.integer == call->variant);
}

/* The identity of anything else is an accident of Python's implementation. */
static value is_same(context *cx, const builtin_call *call) {
    value other = call->args[0];
    if (other.kind != VALUE_BOOL && other.kind != VALUE_NONE) value_refuse(cx, other, "true, false or none");
    return value_bool(call->subject.kind == other.kind && value_equal(cx, call->subject, other));
}

static value leaves_remainder(context *cx, const builtin_call *call) {
    value remainder = value_operate(cx, OP_MODULO, call->subject, value_or(call->args[0], value_int(2)));
    return value_bool(value_equal(cx, remainder, value_int(call->variant)));
}

static value compares(context *cx, const builtin_call *call) {
    return value_operate(cx, (operation)call->variant, call->subject, call->args[0]);
}

#define COMPARISON(name, op) {name, compares, 1, {"other"}, .variant = (op)}

const builtin template_tests[] = {
    {"defined", is_of_kind, .variant = ~KIND(UNDEFINED)},
    {"undefined", is_of_kind, .variant = KIND(UNDEFINED)},
    {"none", is_of_kind, .variant = KIND(NONE)},
    {"string", is_of_kind, .variant = TEXT_KINDS},
    {"mapping", is_of_kind, .variant = KIND(DICT)},
    {"sequence", is_of_kind, .variant = SEQUENCE_KINDS},
    {"iterable", is_of_kind, .variant = SEQUENCE_KINDS | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP)},
    {"boolean", is_of_kind, .variant = KIND(BOOL)},
    {"integer", is_of_kind, .variant = KIND(INT)},
    {"float", is_of_kind, .variant = KIND(FLOAT)},
    {"number", is_of_kind, .variant = KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"callable", is_of_kind, .variant = KIND(FUNCTION) | KIND(MACRO) | KIND(LOOP) | KIND(UNDEFINED)},
    {"true", is_boolean_constant, .variant = true},
    {"false", is_boolean_constant, .variant = false},
    {"sameas", is_same, 1, .parameters = {"other"}},
    {"even", leaves_remainder, .variant = 0},
    {"odd", leaves_remainder, .variant = 1},
    {"divisibleby", leaves_remainder, 1, {"num"}, .variant = 0},
    COMPARISON("in", OP_IN),
    COMPARISON("==", OP_EQUAL),
    COMPARISON("eq", OP_EQUAL),
    COMPARISON("equalto", OP_EQUAL),
    COMPARISON("!=", OP_UNEQUAL),
    COMPARISON("ne", OP_UNEQUAL),
    COMPARISON("<", OP_LESS),
    COMPARISON("lt", OP_LESS),
    COMPARISON("lessthan", OP_LESS),
    COMPARISON("<=", OP_LESS_EQUAL),
    COMPARISON("le", OP_LESS_EQUAL),
    COMPARISON(">", OP_GREATER),
    COMPARISON("gt", OP_GREATER),
    COMPARISON("greaterthan", OP_GREATER),
    COMPARISON(">=", OP_GREATER_EQUAL),
    COMPARISON("ge", OP_GREATER_EQUAL),
    {0},
};
