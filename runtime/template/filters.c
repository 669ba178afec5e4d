/* The filters that follow `|`. */
#include "runtime/template/builtins.h"

#include "runtime/template/characters.h"
#include "runtime/template/operators.h"
#include "runtime/template/print.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SELECT_REJECTS = 1, SELECT_BY_ATTRIBUTE = 2 };

static value call_method(context *cx, const char *name, value string, value *args, size_t count) {
    const builtin *method = builtin_find(cx, template_string_methods, value_text(name));
    return builtin_run(cx, method, string, (call_arguments){.positional = {.size = count, .items = args}});
}

/* The subject as a string, for the filters under which a string marked safe would stay so. */
static value subject_text(context *cx, const builtin_call *call) {
    if (call->subject.kind == VALUE_MARKUP) value_refuse(cx, call->subject, "a plain string");
    return value_to_string(cx, call->subject);
}

static value to_string(context *cx, const builtin_call *call) {
    value string = value_to_string(cx, call->subject);
    string.kind = call->subject.kind == VALUE_MARKUP ? VALUE_MARKUP : (value_kind)call->variant;
    return string;
}

static value trim(context *cx, const builtin_call *call) {
    return string_strip(cx, subject_text(cx, call), call->args[0], STRIP_BOTH);
}

static value recase(context *cx, const builtin_call *call) {
    return string_recase(cx, subject_text(cx, call), (letter_case)call->variant);
}

static value replace(context *cx, const builtin_call *call) {
    value args[] = {value_to_string(cx, call->args[0]), value_to_string(cx, call->args[1]), call->args[2]};
    return call_method(cx, "replace", value_to_string(cx, call->subject), args, value_is_given(args[2]) ? 3 : 2);
}

static value format(context *cx, const builtin_call *call) {
    if (call->rest.keywords.size) context_fail(cx, "'format' is not supported with keyword arguments");
    value arguments = call->rest.positional;
    arguments.kind = VALUE_TUPLE;
    return value_operate(cx, OP_MODULO, subject_text(cx, call), arguments);
}

static value indentation(context *cx, value width) {
    return width.kind == VALUE_STRING ? width : value_operate(cx, OP_MULTIPLY, value_text(" "), width);
}

static value indent(context *cx, const builtin_call *call) {
    value margin = indentation(cx, value_or(call->args[0], value_int(4))), out = value_text("");
    bool indents_first = value_is_true(call->args[1]), indents_blank = value_is_true(call->args[2]);
    value text = value_need(cx, call->subject, VALUE_STRING);
    string_append_text(cx, &text, "\n");
    value lines = string_lines(cx, text);
    for (size_t i = 0; i < lines.size; i++) {
        if (i) string_append_text(cx, &out, "\n");
        if (i ? indents_blank || lines.items[i].size : indents_first) string_append(cx, &out, margin);
        string_append(cx, &out, lines.items[i]);
    }
    return out;
}

/* With the parameters of transformers' filter, which replaces Jinja's own. */
static value to_json(context *cx, const builtin_call *call) {
    json_style style = {.item_separator = value_text(", "),
                        .key_separator = value_text(": "),
                        .ascii_only = value_is_true(call->args[0]),
                        .sort_keys = value_is_true(call->args[3])};
    if (value_is_given(call->args[1])) {
        style.indent = indentation(cx, call->args[1]);
        style.item_separator = value_text(",");
    }
    if (value_is_given(call->args[2])) {
        value separators = value_items(cx, call->args[2]);
        if (separators.size != 2) context_fail(cx, "tojson needs two separators, not %zu", separators.size);
        style.item_separator = value_need(cx, separators.items[0], VALUE_STRING);
        style.key_separator = value_need(cx, separators.items[1], VALUE_STRING);
    }
    return value_to_json(cx, call->subject, &style);
}

static value or_default(context *, const builtin_call *call) {
    bool lacking = value_is_true(call->args[1]) ? !value_is_true(call->subject) : call->subject.kind == VALUE_UNDEFINED;
    return lacking ? value_or(call->args[0], value_text("")) : call->subject;
}

/* The number that a string spells, or absent. Python's rarer spellings are refused rather than missed. */
static value parse_number(context *cx, value string) {
    string = string_strip(cx, string, value_none(), STRIP_BOTH);
    context_spend(cx, string.size);
    char *text = memcpy(context_alloc(cx, string.size + 1), string.bytes, string.size), *end;
    if (string_length(cx, string) != string.size || strchr(text, '_'))
        context_fail(cx, "reading a number from '%s' is not supported", text);
    double real = strtod(text, &end);
    if (!string.size || end != text + string.size || strpbrk(text, "xX(")) return value_empty(VALUE_ABSENT);
    return value_float(cx, real);
}

static value to_number(context *cx, const builtin_call *call) {
    bool to_float = call->variant == VALUE_FLOAT;
    value number = value_is_text(call->subject) ? parse_number(cx, call->subject) : call->subject;
    if (!value_is_number(number) && number.kind != VALUE_UNDEFINED)
        return value_or(call->args[0], to_float ? value_float(cx, 0) : value_int(0));
    double real = value_need_number(cx, number);
    if (to_float) return value_float(cx, real);
    if (value_is_integer(number)) return value_int(number.integer);
    if (fabs(real) >= 0x1p53) context_fail(cx, "'int' of a number beyond 53 bits is not supported");
    return value_int((int64_t)real);
}

static value absolute(context *cx, const builtin_call *call) {
    bool negative = signbit(value_need_number(cx, call->subject));
    return value_operate(cx, OP_MULTIPLY, call->subject, value_int(negative ? -1 : 1));
}

static value length(context *cx, const builtin_call *call) {
    return value_int((int64_t)value_length(cx, call->subject));
}

static value to_list(context *cx, const builtin_call *call) {
    return value_items(cx, call->subject);
}

static value pairs(context *cx, const builtin_call *call) {
    value dict = call->subject.kind == VALUE_UNDEFINED ? value_empty(VALUE_DICT) : call->subject;
    return value_wrap(cx, VALUE_GENERATOR, dict_list(cx, value_need(cx, dict, VALUE_DICT), DICT_PAIRS));
}

/* The variant is the index. */
static value end_item(context *cx, const builtin_call *call) {
    value items = call->subject;
    if (items.kind == VALUE_GENERATOR && call->variant < 0) value_refuse(cx, items, "a sequence");
    return value_subscript(cx, items.kind == VALUE_STRING ? items : value_items(cx, items), value_int(call->variant));
}

static value reverse(context *cx, const builtin_call *call) {
    value_kind kind = call->subject.kind;
    value items = kind == VALUE_STRING ? call->subject : value_items(cx, call->subject);
    value reversed = value_slice(cx, items, value_none(), value_none(), value_int(-1));
    return kind == VALUE_STRING || kind == VALUE_GENERATOR ? reversed : value_wrap(cx, VALUE_GENERATOR, reversed);
}

/* The keys of a path such as "function.name" or "calls.0". */
static value path_keys(context *cx, value path) {
    value keys = value_empty(VALUE_LIST), dot = value_text(".");
    if (path.kind == VALUE_STRING)
        keys = call_method(cx, "split", path, &dot, 1);
    else if (value_is_given(path))
        list_append(cx, &keys, path);
    for (size_t i = 0; path.kind == VALUE_STRING && i < keys.size; i++) {
        value key = keys.items[i];
        if (key.size && !string_strip(cx, key, value_text("0123456789"), STRIP_LEFT).size)
            keys.items[i] = builtin_filter(cx, value_text("int"), key, (call_arguments){0});
    }
    return keys;
}

/* What lies at `path` in each of the items; the items themselves if no path is given. */
static value pluck(context *cx, value items, value path, value fallback) {
    value keys = path_keys(cx, path), plucked = value_empty(VALUE_LIST);
    for (size_t i = 0; i < items.size; i++) {
        value found = items.items[i];
        context_spend(cx, keys.size);
        for (size_t k = 0; k < keys.size; k++) {
            found = value_subscript(cx, found, keys.items[k]);
            if (found.kind == VALUE_UNDEFINED && value_is_given(fallback)) found = fallback;
        }
        list_append(cx, &plucked, found);
    }
    return plucked;
}

static value join(context *cx, const builtin_call *call) {
    value parts = pluck(cx, value_items(cx, call->subject), call->args[1], value_none());
    for (size_t i = 0; i < parts.size; i++)
        parts.items[i] = value_to_string(cx, parts.items[i]);
    return call_method(cx, "join", value_to_string(cx, value_or(call->args[0], value_text(""))), &parts, 1);
}

static value sum(context *cx, const builtin_call *call) {
    value terms = pluck(cx, value_items(cx, call->subject), call->args[0], value_none());
    value total = value_or(call->args[1], value_int(0));
    for (size_t i = 0; i < terms.size; i++)
        total = value_operate(cx, OP_ADD, total, terms.items[i]);
    return total;
}

static value shift(context *cx, call_arguments *arguments) {
    if (!arguments->positional.size) context_fail(cx, "the name of an attribute or a filter is missing");
    arguments->positional.size--;
    return *arguments->positional.items++;
}

/* For map and select, anything false counts as empty. */
static value items_if_any(context *cx, value subject) {
    return value_is_true(subject) ? value_items(cx, subject) : value_empty(VALUE_LIST);
}

static value map(context *cx, const builtin_call *call) {
    call_arguments rest = call->rest;
    value items = items_if_any(cx, call->subject), path = dict_get(cx, rest.keywords, value_text("attribute"));
    if (!rest.positional.size && path.kind != VALUE_ABSENT)
        return value_wrap(cx, VALUE_GENERATOR,
                          pluck(cx, items, path, dict_get(cx, rest.keywords, value_text("default"))));
    value filter = shift(cx, &rest), results = value_empty(VALUE_LIST);
    for (size_t i = 0; i < items.size; i++)
        list_append(cx, &results, builtin_filter(cx, filter, items.items[i], rest));
    return value_wrap(cx, VALUE_GENERATOR, results);
}

static value select_items(context *cx, const builtin_call *call) {
    call_arguments rest = call->rest;
    value items = items_if_any(cx, call->subject), kept = value_empty(VALUE_LIST);
    value tested = call->variant & SELECT_BY_ATTRIBUTE ? pluck(cx, items, shift(cx, &rest), value_none()) : items;
    value test = rest.positional.size ? shift(cx, &rest) : value_empty(VALUE_ABSENT);
    bool rejects = call->variant & SELECT_REJECTS;
    context_spend(cx, items.size);
    for (size_t i = 0; i < items.size; i++) {
        value verdict = test.kind == VALUE_ABSENT ? tested.items[i] : builtin_test(cx, test, tested.items[i], rest);
        if (value_is_true(verdict) != rejects) list_append(cx, &kept, items.items[i]);
    }
    return value_wrap(cx, VALUE_GENERATOR, kept);
}

/* What the items are compared by. */
static value sort_keys(context *cx, value items, value case_sensitive, value path) {
    if (path.kind == VALUE_STRING && string_find(cx, path, 0, value_text(",")) != SIZE_MAX)
        context_fail(cx, "sorting by several attributes is not supported");
    value keys = pluck(cx, items, path, value_none());
    for (size_t i = 0; i < keys.size && !value_is_true(case_sensitive); i++)
        if (value_is_text(keys.items[i])) keys.items[i] = string_recase(cx, keys.items[i], CASE_LOWER);
    return keys;
}

static bool sorts_in_reverse(context *cx, value flag) {
    return value_need_integer(cx, value_or(flag, value_bool(false))) != 0;
}

static value sort(context *cx, const builtin_call *call) {
    value items = value_items(cx, call->subject);
    return list_sorted(cx, items, sort_keys(cx, items, call->args[1], call->args[2]),
                       sorts_in_reverse(cx, call->args[0]));
}

static value sort_dict(context *cx, const builtin_call *call) {
    value items = dict_list(cx, value_need(cx, call->subject, VALUE_DICT), DICT_PAIRS);
    value by = value_or(call->args[1], value_text("key"));
    if (!value_is_word(by, "key") && !value_is_word(by, "value")) context_fail(cx, "dictsort sorts by key or by value");
    value keys = sort_keys(cx, items, call->args[0], value_int(value_is_word(by, "value")));
    return list_sorted(cx, items, keys, sorts_in_reverse(cx, call->args[2]));
}

/* The variant is true for the greatest. */
static value extreme(context *cx, const builtin_call *call) {
    value items = value_items(cx, call->subject), keys = sort_keys(cx, items, call->args[0], call->args[1]);
    return value_subscript(cx, list_sorted(cx, items, keys, call->variant), value_int(0));
}

static value unique(context *cx, const builtin_call *call) {
    value items = value_items(cx, call->subject), keys = sort_keys(cx, items, call->args[0], call->args[1]);
    value firsts = value_empty(VALUE_DICT);
    for (size_t i = 0; i < items.size; i++)
        if (dict_get(cx, firsts, keys.items[i]).kind == VALUE_ABSENT)
            dict_set(cx, &firsts, keys.items[i], items.items[i]);
    return value_wrap(cx, VALUE_GENERATOR, dict_list(cx, firsts, DICT_VALUES));
}

const builtin template_filters[] = {
    {"abs", absolute, .required = 0},
    {"capitalize", recase, .variant = CASE_CAPITALIZED},
    {"count", length, .required = 0},
    {"d", or_default, .parameters = {"default_value", "boolean"}},
    {"default", or_default, .parameters = {"default_value", "boolean"}},
    {"dictsort", sort_dict, .parameters = {"case_sensitive", "by", "reverse"}},
    {"first", end_item, .variant = 0},
    {"float", to_number, 0, {"default"}, .variant = VALUE_FLOAT},
    {"format", format, .variadic = true},
    {"indent", indent, .parameters = {"width", "first", "blank"}},
    {"int", to_number, 0, {"default"}, .variant = VALUE_INT},
    {"items", pairs, .required = 0},
    {"join", join, .parameters = {"d", "attribute"}},
    {"last", end_item, .variant = -1},
    {"length", length, .required = 0},
    {"list", to_list, .required = 0},
    {"lower", recase, .variant = CASE_LOWER},
    {"map", map, .variadic = true},
    {"max", extreme, 0, {"case_sensitive", "attribute"}, .variant = true},
    {"min", extreme, 0, {"case_sensitive", "attribute"}, .variant = false},
    {"reject", select_items, .variant = SELECT_REJECTS, .variadic = true},
    {"rejectattr", select_items, .variant = SELECT_REJECTS | SELECT_BY_ATTRIBUTE, .variadic = true},
    {"replace", replace, 2, .parameters = {"old", "new", "count"}},
    {"reverse", reverse, .required = 0},
    {"safe", to_string, .variant = VALUE_MARKUP},
    {"select", select_items, .variadic = true},
    {"selectattr", select_items, .variant = SELECT_BY_ATTRIBUTE, .variadic = true},
    {"sort", sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"string", to_string, .variant = VALUE_STRING},
    {"sum", sum, .parameters = {"attribute", "start"}},
    {"title", recase, .variant = CASE_WORDS},
    {"tojson", to_json, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", trim, .parameters = {"chars"}},
    {"unique", unique, .parameters = {"case_sensitive", "attribute"}},
    {"upper", recase, .variant = CASE_UPPER},
    {0},
};
